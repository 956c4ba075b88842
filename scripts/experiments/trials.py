"""The trials behind `tiny`'s defaults: `python -m scripts.experiments.trials LIBRISPEECH_DIR OUT [TRIAL...]`

Each is fine-tuned on one transcript in twenty, and scored on training speakers whose transcripts it never sees.
"""

import sys
from pathlib import Path

from scripts.experiments.corpora import read_speech
from scripts.experiments.notebook import Notebook, Result, rate_with_interval
from scripts.experiments.payoff import read_speech_encoder

# A later flag wins, so each trial names only what it changes.
_START = "--output-rate 25 --base-lr 0.06 --mask-prob 0.3 --mask-length 4 --spectral-jitter 1 --num-updates 600"
_LIGHT = "--mask-prob 0.1 --mask-length 5"
_SCALE = "--encoder-lr-scale 0.5"
_SHORT_PRETRAINING = "--num-updates 1000"
_TEACHER = "--teacher facebook/wav2vec2-base-960h --max-frames 25000"

FROM_SCRATCH = {
    "scratch": "",
    "scratch-light": f"{_LIGHT} --spectral-jitter 0.5",
    "scratch-light-1500": f"{_LIGHT} --num-updates 1500 --base-lr 0.05",
    "scratch-2500": "--num-updates 2500 --base-lr 0.05",
}
FINETUNING = {
    "pretrained": _SCALE,
    "slow-encoder": "--encoder-lr-scale 0.15",
    "slow-encoder-50hz": "--encoder-lr-scale 0.15 --output-rate 50",
    "no-masks": f"{_SCALE} --mask-prob 0",
    "spectral-masks": f"{_SCALE} --mask-prob 0 --spectral-jitter 2 --frequency-masks 2 "
    "--mask-channel-prob 0.25 --mask-channel-length 8",
    "longer": "--num-updates 1500 --encoder-lr-scale 0.3 --mask-prob 0.5",
}
PRETRAINING = {"short-pretraining": ""}
TRIALS = (*FROM_SCRATCH, *FINETUNING, *PRETRAINING, "outside-teacher")


def run_trial(name: str, librispeech: Path, notebook: Notebook) -> Result:
    manifests = read_speech(librispeech, notebook.folder / "read-20-tuning", 20, tuning=True)
    if name in FROM_SCRATCH:
        return notebook.finetune(manifests, None, f"{_START} {FROM_SCRATCH[name]}")
    if name in FINETUNING:
        encoder = read_speech_encoder(librispeech, notebook)
    elif name in PRETRAINING:
        encoder = read_speech_encoder(librispeech, notebook, f"{_SHORT_PRETRAINING} {PRETRAINING[name]}")
    else:  # On a CPU, this teacher takes an hour for all of the audio.
        fifth = read_speech(librispeech, notebook.folder / "read-fifth-tuning", 20, tuning=True, audio_every=5)
        encoder = notebook.pretrain(fifth, notebook.labels(fifth, _TEACHER), _SHORT_PRETRAINING)
    return notebook.finetune(manifests, encoder, f"{_START} {FINETUNING.get(name, _SCALE)}")


def main(librispeech: str, out: str, *names: str) -> None:
    if unknown := set(names) - set(TRIALS):
        sys.exit(f"There is no trial {min(unknown)}. Give some of: {' '.join(TRIALS)}")
    for name in names or TRIALS:
        result = run_trial(name, Path(librispeech), Notebook(Path(out)))
        print(
            f"{name}: CER {rate_with_interval(result, 'cer')}, validation loss {result['valid_loss']:.2f}", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
