"""Pretrained against from scratch, on the test sets: `python -m scripts.experiments.payoff CORPUS OUT ROW...`

A ROW is `digits`, with the Free Spoken Digit Dataset's recordings as CORPUS; or `fifth` or `twentieth`, with a
folder that holds Mini LibriSpeech as train/ and dev/.
"""

import statistics
import sys
from pathlib import Path

from scripts.experiments.corpora import digits, read_speech
from scripts.experiments.runner import Measure, Result, StageRunner, rate_with_interval

SEEDS = (1, 2, 3)
READ_SPEECH_PRETRAINING = "--num-updates 5000"  # the default, rounded
READ_SPEECH_ROWS = {"fifth": 5, "twentieth": 20}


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


def read_speech_row(librispeech: Path, runner: StageRunner, every: int) -> None:
    manifests = read_speech(librispeech, runner.folder / f"read-{every}", every, tuning=False)
    pretrained = runner.finetune(manifests, read_speech_encoder(librispeech, runner))
    scratch = runner.finetune(manifests, None, f"--num-updates {_updates_in_equal_time(pretrained)}")
    _show(f"one transcript in {every}", "cer", pretrained, scratch)


def read_speech_audio(librispeech: Path, runner: StageRunner) -> Path:
    """Pretraining reads no transcripts, so these cuts serve every share of them."""
    return read_speech(librispeech, runner.folder / "read-20", 20, tuning=False)


def read_speech_encoder(librispeech: Path, runner: StageRunner) -> Result:
    audio = read_speech_audio(librispeech, runner)
    return runner.pretrain(audio, runner.labels(audio), READ_SPEECH_PRETRAINING)


def _updates_in_equal_time(pretrained: Result) -> int:
    """As many as fine-tuning would have made in the time of all three stages, and a tenth more, as times vary."""
    return int(1.1 * pretrained["updates"] * pretrained["total_minutes"] / pretrained["minutes"])


def _show(title: str, measure: Measure, pretrained: Result, scratch: Result) -> None:
    for name, result in {"pretrained": pretrained, "from scratch": scratch}.items():
        figures = f"{measure.upper()} {rate_with_interval(result, measure)} in {result['total_minutes']:.1f} min"
        print(f"{title}, {name}: {figures}", flush=True)


def main(corpus: str, out: str, *rows: str) -> None:
    runner = StageRunner(Path(out))
    if not rows or set(rows) - {"digits", *READ_SPEECH_ROWS}:
        sys.exit(__doc__)
    for row in rows:
        if row == "digits":
            digits_row(Path(corpus), runner)
        else:
            read_speech_row(Path(corpus), runner, READ_SPEECH_ROWS[row])


if __name__ == "__main__":
    main(*sys.argv[1:])
