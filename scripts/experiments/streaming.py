"""What does streaming cost? `python -m scripts.experiments.streaming CORPUS OUT TRIAL...`

With Mini LibriSpeech as CORPUS, a TRIAL is `converted` (from a non-causal pretraining) or `scratch`. The delay of
words is measured from where the non-causal recogniser ends them, so that the trials share one clock.
With the Free Spoken Digit Dataset, `digits` trains both heads and compares sherpa-onnx's text with ours.
"""

import sys
from pathlib import Path
from typing import cast

from scripts.experiments.corpora import digits, read_speech
from scripts.experiments.longer import FINETUNING, PRETRAINING
from scripts.experiments.runner import Result, StageRunner, rate_with_interval
from zipssl.data.corpus import cuts_path_of
from zipssl.tools.stages import run_stage

TRIALS = ("converted", "scratch", "digits")
CHUNK_SIZES, LEFT_CONTEXT_FRAMES = (16, 32), 128
DIGITS_TRAINING = "--causal 1 --use-ctc 1 --use-transducer 1 --ctc-loss-scale 1 --num-updates 600"


def write_word_times(model: Result, cuts: Path, path: Path) -> Path:
    files = run_stage("transcribe", [cuts, "--checkpoint", model["checkpoint"], "--format", "json"])["files"]
    words = ((file["id"], word["start"], word["end"], word["word"]) for file in files for word in file["words"])
    path.write_text("".join(f"{cut} 1 {start:.3f} {end - start:.3f} {word}\n" for cut, start, end, word in words))
    return path


def read_speech_trial(librispeech: Path, runner: StageRunner, trial: str) -> None:
    audio = read_speech(librispeech, runner.folder / "read-20", 20, tuning=False)
    tuning = read_speech(librispeech, runner.folder / "tuning-5", 5, tuning=True)
    encoder = runner.pretrain(audio, runner.labels(audio), PRETRAINING)
    causal = runner.finetune(tuning, encoder if trial == "converted" else None, f"{FINETUNING} --causal 1")
    whole, cuts = runner.finetune(tuning, encoder, FINETUNING), cuts_path_of(tuning, "dev")
    for name, model in {"non-causal": whole, trial: causal}.items():
        print(f"{name}, whole utterances: CER {rate_with_interval(model, 'cer')}", flush=True)
    times = write_word_times(whole, cuts, Path(causal["folder"]) / "non-causal-words.ctm")
    for size in CHUNK_SIZES:
        flags = ["--chunk-size", size, "--left-context-frames", LEFT_CONTEXT_FRAMES, "--word-times", times]
        result = run_stage("decode", ["--checkpoint", causal["checkpoint"], "--cuts", cuts, *flags])
        chunks, delay = result["streaming"]["description"], result["streaming"]["word_delay"]
        print(f"{trial}, {chunks}: CER {rate_with_interval(cast(Result, result), 'cer')}, delay {delay}", flush=True)


def digits_trial(fsdd: Path, runner: StageRunner) -> None:
    manifests = digits(fsdd, runner.folder / "digits", tuning=False)
    model = runner.finetune(manifests, None, DIGITS_TRAINING)
    flags = ["--checkpoint", model["checkpoint"], "--cuts", cuts_path_of(manifests, "dev")]
    exported = run_stage("export", [*flags, "--out", Path(model["folder"]) / "export"])
    for head, by_precision in exported["sherpa_onnx"].items():
        for precision, trial in by_precision.items():
            print(f"digits, {head}, {precision}: {trial}", flush=True)


def main(corpus: str, out: str, *trials: str) -> None:
    if not trials or set(trials) - set(TRIALS):
        sys.exit(__doc__)
    for trial in trials:
        if trial == "digits":
            digits_trial(Path(corpus), StageRunner(Path(out)))
        else:
            read_speech_trial(Path(corpus), StageRunner(Path(out)), trial)


if __name__ == "__main__":
    main(*sys.argv[1:])
