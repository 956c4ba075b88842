"""What untranscribed audio is worth: `python -m scripts.experiments.payoff CORPUS OUT ROW...`

A ROW is `digits`, with the Free Spoken Digit Dataset's recordings as CORPUS; or `twentieth`, `fifth`, `teacher`,
`lengths` or `labels`, with a folder that holds Mini LibriSpeech as train/ and dev/, and lm-text.txt.gz. Those go
through `zipssl run`. dev/ is its test set. Its dev set, which makes every choice, is some untranscribed audio of three
training speakers, with its transcripts restored.
"""

import json
import shlex
import shutil
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from scripts.experiments.corpora import digits, tuning_speakers, utterances, write_table
from scripts.experiments.length_plot import plot_lengths
from scripts.experiments.runner import PLAIN_TINY, Measure, Result, StageRunner, children_cpu_s, rate_with_interval
from zipssl.command import reporting_errors
from zipssl.config import REQUIRED, option, parse
from zipssl.files import write_json
from zipssl.tools.stages import StageResult, run_stage

SEEDS = (1, 2, 3)
TRANSCRIBED_EVERY = {"fifth": 5, "twentieth": 20}
_DEV_EVERY, _DEV_PLACE = 5, 2  # never an utterance that a row transcribes
_LEAST_GAIN = 0.01
_ROUNDS = 2  # the default of `zipssl run`
_NO_STUDENTS = ("--self-training-rounds", 0)


@dataclass(frozen=True)
class PayoffSettings:
    """What untranscribed audio is worth, on digits and on read speech."""

    corpus: Path = option(REQUIRED, "the speech", positional=True)
    out: Path = option(REQUIRED, "a repeat skips what is finished there", positional=True)
    row: tuple[Literal["digits", "twentieth", "fifth", "teacher", "lengths", "labels"], ...] = option(
        REQUIRED, "to measure", positional=True
    )
    teacher: str = option("openai/whisper-small", "for the row `teacher`")
    pretrain_flags: str = option("", "for every pretraining of read speech")
    finetune_flags: str = option("", "for every fine-tuning of read speech, but the baseline's")
    baseline_epochs: tuple[int, ...] = option((30, 60, 120, 240), "tried until dev stops improving")
    lengths: tuple[int, ...] = option((490, 1550), "updates of pretraining for the row `lengths`, beside the default's")
    audio_every: int = option(1, "use one utterance in this many, for a quick check", at_least=1)


def digits_row(fsdd: Path, runner: StageRunner) -> None:
    manifests = digits(fsdd, runner.folder / "digits", tuning=False)
    pairs = []
    for seed in SEEDS:
        flags = f"--seed {seed}"
        encoder = runner.pretrain(manifests, runner.labels(manifests, flags), f"{PLAIN_TINY} {flags}")
        pretrained = runner.finetune(manifests, encoder, flags)
        scratch = runner.finetune(manifests, None, f"{flags} --num-updates {_updates_in_equal_time(pretrained)}")
        _show(f"digits, seed {seed}", "wer", pretrained, scratch)
        pairs.append((pretrained["wer"], scratch["wer"]))
    means = map(statistics.mean, zip(*pairs, strict=True))
    print("digits, mean WER: pretrained {:.1f}%, from scratch {:.1f}%".format(*means))


def transcribed_row(settings: PayoffSettings, row: str) -> None:
    ours, baseline = recipe_steps(settings, row), best_baseline(settings, row)
    _show_run(f"{row}, from scratch for {baseline['finetune']['updates']:,} updates", baseline)
    for title, run in ours.items():
        _show_run(f"{row}, {title}", run, baseline)


def recipe_steps(settings: PayoffSettings, row: str) -> dict[str, StageResult]:
    """They share a folder, so each only adds to the one before."""
    steps = {f"round {number} of pretraining": _after_round(settings, row, number) for number in range(1, _ROUNDS + 1)}
    return steps | {
        "the whole recipe": _ours(settings, row, TRANSCRIBED_EVERY[row], f"{row}-whole", "--rounds", _ROUNDS)
    }


def _after_round(settings: PayoffSettings, row: str, number: int) -> StageResult:
    """The earlier rounds are run first, so that its time is that of this round alone."""
    if number > 1:
        _after_round(settings, row, number - 1)
    return _ours(settings, row, TRANSCRIBED_EVERY[row], f"{row}-round-{number}", "--rounds", number, *_NO_STUDENTS)


def teacher_row(settings: PayoffSettings) -> None:
    true = _ours(settings, "all", 1, "all")
    _show_run("every true transcript", true)
    _show_run(f"{settings.teacher}'s", _ours(settings, "none", 0, "teacher", "--teacher", settings.teacher), true)


def lengths_row(settings: PayoffSettings) -> None:
    """One round, with one transcript in twenty."""
    every, alone = TRANSCRIBED_EVERY["twentieth"], ("--rounds", 1, *_NO_STUDENTS)
    runs = [
        _run(settings, f"length-{count}", every, f"length-{count}", *alone, f"--pretrain-flags=--num-updates {count}")
        for count in settings.lengths
    ]
    runs.append(_after_round(settings, "twentieth", 1))
    for run in runs:
        _show_run(f"{run['pretrain']['updates']:,} updates of pretraining", run)
    plot_lengths(runs, best_baseline(settings, "twentieth"), settings.out / "lengths.svg")


def labels_row(settings: PayoffSettings) -> None:
    """Better labels against more time: `fifth`'s second encoder, and a third round, for one transcript in twenty."""
    own, other = (_after_round(settings, row, 2) for row in ("twentieth", "fifth"))
    start = f"{settings.finetune_flags} --init {shlex.quote(other['pretrain']['checkpoint'])}"
    flags = "--rounds", 0, *_NO_STUDENTS, f"--finetune-flags={start}"
    better = _run(settings, "better-labels", TRANSCRIBED_EVERY["twentieth"], "better-labels", *flags)
    _show_run("labels from the recogniser of one transcript in twenty", own)
    _show_run("from that of one in five", better, own)
    _show_run("a third round instead", _after_round(settings, "twentieth", 3), own)


def best_baseline(settings: PayoffSettings, row: str) -> StageResult:
    """Each length is a new run, since the schedule follows the length. `mini` is what ours takes for this audio."""
    runs: list[StageResult] = []
    for epochs in settings.baseline_epochs:
        name = f"{row}-scratch-{epochs}"
        flags = ["--model", "mini", f"--finetune-flags=--num-epochs {epochs}", *_NO_STUDENTS]
        runs.append(_run(settings, name, TRANSCRIBED_EVERY[row], name, "--rounds", 0, *flags))
        if len(runs) > 1 and runs[-1]["cer"] > (1 - _LEAST_GAIN) * runs[-2]["cer"]:
            break
    else:
        print(f"{row}: the baseline had not stopped improving; give more --baseline-epochs", flush=True)
    return min(runs, key=lambda run: run["cer"])


def _ours(settings: PayoffSettings, folder: str, every: int, name: str, *flags: object) -> StageResult:
    """The first round hears the same audio in every row, so a finished one is copied."""
    done = (settings.out / row for row in ("twentieth", "fifth", "all", "none"))
    source = next((each for each in done if (each / "pretrain/pretrain.pt").exists()), None)
    if source and not (settings.out / folder / "pretrain").exists():
        for part in ("manifests/labels", "pretrain"):
            shutil.copytree(source / part, settings.out / folder / part)
    own = f"--pretrain-flags={settings.pretrain_flags}", f"--finetune-flags={settings.finetune_flags}"
    return _run(settings, folder, every, name, *own, *flags)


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
        result |= {"cpu_s": children_cpu_s() - cpu_s, "wall_s": time.monotonic() - wall_s}
        model = ["--manifest-dir", out / "manifests", "--checkpoint", result["checkpoint"]]
        write_json(path, result | {"greedy": run_stage("decode", [*model, "--out", out / f"greedy-{name}"])["sets"]})
    return dict(json.loads(path.read_bytes()))


def _show_run(title: str, run: StageResult, baseline: StageResult | None = None) -> None:
    def rates(each: StageResult) -> tuple[StageResult, StageResult]:
        return each["sets"]["test"], each["greedy"]["test"]

    parts = []
    for search, own, other in zip(("with the LM", "greedy"), rates(run), rates(baseline or run), strict=True):
        change = f" ({own['cer'] / other['cer'] - 1:+.0%})" * bool(baseline)
        parts.append(f"{search} CER {own['cer']:.1f}%{change}, WER {own['wer']:.1f}%")
    print(f"{title}: {'; '.join(parts)}; this step took {run['cpu_s'] / 60:.0f} min of processor time", flush=True)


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
        elif row == "lengths":
            lengths_row(settings)
        elif row == "labels":
            labels_row(settings)
        else:
            transcribed_row(settings, row)


if __name__ == "__main__":
    with reporting_errors():
        measure(parse(PayoffSettings, sys.argv[1:], "python -m scripts.experiments.payoff", {})[0])
