"""What untranscribed audio is worth: `python -m scripts.experiments.payoff CORPUS OUT ROW...`

A ROW is `digits`, with the Free Spoken Digit Dataset's recordings as CORPUS; or `twentieth`, `fifth` or `teacher`,
with a folder that holds Mini LibriSpeech as train/ and dev/, and lm-text.txt.gz. Those go through `zipssl run`.
dev/ is its test set. Its dev set, which makes every choice, is some untranscribed audio of three training speakers,
with its transcripts restored.
"""

import json
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from scripts.experiments.corpora import digits, tuning_speakers, utterances, write_table
from scripts.experiments.runner import Measure, Result, StageRunner, children_cpu_s, rate_with_interval
from zipssl.command import reporting_errors
from zipssl.config import REQUIRED, option, parse
from zipssl.files import write_json
from zipssl.tools.stages import StageResult, run_stage

SEEDS = (1, 2, 3)
TRANSCRIBED_EVERY = {"fifth": 5, "twentieth": 20}
_DEV_EVERY, _DEV_PLACE = 5, 2  # never an utterance that a row transcribes
_LEAST_GAIN = 0.01


@dataclass(frozen=True)
class PayoffSettings:
    """What untranscribed audio is worth, on digits and on read speech."""

    corpus: Path = option(REQUIRED, "the speech", positional=True)
    out: Path = option(REQUIRED, "a repeat skips what is finished there", positional=True)
    row: tuple[Literal["digits", "twentieth", "fifth", "teacher"], ...] = option(
        REQUIRED, "to measure", positional=True
    )
    teacher: str = option("openai/whisper-small", "for the row `teacher`")
    pretrain_flags: str = option("", "for every pretraining of read speech")
    finetune_flags: str = option("", "for every fine-tuning of read speech, but the baseline's")
    baseline_updates: tuple[int, ...] = option((1500, 3000, 6000, 12000, 24000), "tried until dev stops improving")
    audio_every: int = option(1, "use one utterance in this many, for a quick check", at_least=1)


def digits_row(fsdd: Path, runner: StageRunner) -> None:
    manifests = digits(fsdd, runner.folder / "digits", tuning=False)
    pairs = []
    for seed in SEEDS:
        flags = f"--seed {seed}"
        encoder = runner.pretrain(manifests, runner.labels(manifests, flags), flags)
        pretrained = runner.finetune(manifests, encoder, flags)
        scratch = runner.finetune(manifests, None, f"{flags} --num-updates {_updates_in_equal_time(pretrained)}")
        _show(f"digits, seed {seed}", "wer", pretrained, scratch)
        pairs.append((pretrained["wer"], scratch["wer"]))
    means = map(statistics.mean, zip(*pairs, strict=True))
    print("digits, mean WER: pretrained {:.1f}%, from scratch {:.1f}%".format(*means))


def transcribed_row(settings: PayoffSettings, row: str) -> None:
    every = TRANSCRIBED_EVERY[row]
    baseline = _baseline(settings, row, every)
    ours = ["--pretrain-flags", settings.pretrain_flags, "--finetune-flags", settings.finetune_flags]
    alone = _run(settings, row, every, f"{row}-pretrained", *ours, "--self-training-rounds", 0)
    whole = _run(settings, row, every, f"{row}-whole", *ours)  # in the same folder, so it only adds the rounds
    whole |= {cost: whole[cost] + alone[cost] for cost in ("cpu_s", "wall_s")}
    _show_run(f"{row}, from scratch for {baseline['finetune']['updates']:,} updates", baseline)
    _show_run(f"{row}, pretraining alone", alone, baseline)
    _show_run(f"{row}, the whole recipe", whole, baseline)


def teacher_row(settings: PayoffSettings) -> None:
    ours = ["--pretrain-flags", settings.pretrain_flags, "--finetune-flags", settings.finetune_flags]
    true = _run(settings, "all", 1, "all", *ours)
    _show_run("every true transcript", true)
    _show_run(f"{settings.teacher}'s", _run(settings, "none", 0, "teacher", *ours, "--teacher", settings.teacher), true)


def _baseline(settings: PayoffSettings, row: str, every: int) -> StageResult:
    """Each length is a new run, since the schedule follows the length. `tiny` is what ours takes for this audio."""
    runs: list[StageResult] = []
    for updates in settings.baseline_updates:
        name = f"{row}-scratch-{updates}"
        flags = ["--model", "tiny", "--finetune-flags", f"--num-updates {updates}", "--self-training-rounds", "0"]
        runs.append(_run(settings, name, every, name, "--rounds", 0, *flags))
        if len(runs) > 1 and runs[-1]["cer"] > (1 - _LEAST_GAIN) * runs[-2]["cer"]:
            break
    else:
        print(f"{row}: the baseline had not stopped improving; give more --baseline-updates", flush=True)
    return min(runs, key=lambda run: run["cer"])


def _run(settings: PayoffSettings, folder: str, every: int, name: str, *flags: object) -> StageResult:
    """With one transcript in `every`, or none for 0. The result is kept as NAME.json."""
    path, out = settings.out / f"{name}.json", settings.out / folder
    if not path.exists():
        rows = utterances(settings.corpus / "train")[:: settings.audio_every]
        speakers = tuning_speakers(rows)
        dev = [row for row in rows[_DEV_PLACE::_DEV_EVERY] if row[1] in speakers]
        texts = (text * bool(every and index % every == 0) for index, (_, _, text) in enumerate(rows))
        train = [(row[0], row[1], text) for row, text in zip(rows, texts, strict=True) if row not in dev]
        test = utterances(settings.corpus / "dev")[:: settings.audio_every]
        words = [write_table(out / "train.csv", train), "--dev", write_table(out / "dev.csv", dev)]
        words += ["--test", write_table(out / "test.csv", test), "--lm-text", settings.corpus / "lm-text.txt.gz"]
        cpu_s, wall_s = children_cpu_s(), time.monotonic()
        result = run_stage("run", [*words, "--out", out, *flags])
        write_json(path, result | {"cpu_s": children_cpu_s() - cpu_s, "wall_s": time.monotonic() - wall_s})
    return dict(json.loads(path.read_bytes()))


def _show_run(title: str, run: StageResult, baseline: StageResult | None = None) -> None:
    test = run["sets"]["test"]
    change = f" ({test['cer'] / baseline['sets']['test']['cer'] - 1:+.0%})" if baseline else ""
    times = f"{run['wall_s'] / 60:.0f} min, or {run['cpu_s'] / 60:.0f} of processor time"
    print(f"{title}: CER {test['cer']:.1f}%{change}, WER {test['wer']:.1f}%, in {times}", flush=True)


def _updates_in_equal_time(pretrained: Result) -> int:
    """As many as fine-tuning would have made in the time of all three stages, and a tenth more, as times vary."""
    return int(1.1 * pretrained["updates"] * pretrained["total_minutes"] / pretrained["minutes"])


def _show(title: str, measure: Measure, pretrained: Result, scratch: Result) -> None:
    for name, result in {"pretrained": pretrained, "from scratch": scratch}.items():
        figures = f"{measure.upper()} {rate_with_interval(result, measure)} in {result['total_minutes']:.1f} min"
        print(f"{title}, {name}: {figures}", flush=True)


def measure(settings: PayoffSettings) -> None:
    for row in settings.row:
        if row == "digits":
            digits_row(settings.corpus, StageRunner(settings.out))
        elif row == "teacher":
            teacher_row(settings)
        else:
            transcribed_row(settings, row)


if __name__ == "__main__":
    with reporting_errors():
        measure(parse(PayoffSettings, sys.argv[1:], "python -m scripts.experiments.payoff", {})[0])
