"""The trials behind `tiny`'s defaults: `python -m scripts.experiments.trials LIBRISPEECH_DIR OUT [TRIAL...]`

Each is fine-tuned on one transcript in twenty, and scored on training speakers whose transcripts it never sees.
A trial of pretraining is also probed: a CTC head alone is trained on its frozen encoder.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from scripts.experiments.corpora import read_speech
from scripts.experiments.runner import PLAIN_TINY, Result, StageRunner, rate_with_interval

# A later flag wins, so each trial names only what it changes.
_START = "--output-rate 25 --base-lr 0.06 --mask-prob 0.3 --mask-length 4 --spectral-jitter 1 --num-updates 600"
_LIGHT = "--mask-prob 0.1 --mask-length 5"
_SCALE = "--encoder-lr-scale 0.5"
_PRETRAINING, _SHORT_PRETRAINING = f"{PLAIN_TINY} --num-updates 5000", f"{PLAIN_TINY} --num-updates 1000"
_PROBE = (
    "--num-updates 200 --freeze-encoder-updates 200 --mask-prob 0 --spectral-jitter 0 --speed-perturb 0 "
    "--regularisers 0 --base-lr 0.1 --warmup-batches 10"
)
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
    "no-hold": f"{_SCALE} --freeze-encoder-updates 0",
    "long-hold": f"{_SCALE} --freeze-encoder-updates 150",
    "no-masks": f"{_SCALE} --mask-prob 0",
    "spectral-masks": f"{_SCALE} --mask-prob 0 --spectral-jitter 2 --frequency-masks 2 "
    "--mask-channel-prob 0.25 --mask-channel-length 8",
    "longer": "--num-updates 1500 --encoder-lr-scale 0.3 --mask-prob 0.5",
}
PRETRAINING = {
    "short": "",
    "other-seed": "--seed 2",
    "fewer-masks": "--mask-prob 0.35",
    "long-masks": "--mask-length 10",
    "unmasked-loss": "--pred-nomask-weight 1",
    "unmasked-loss-5000": "--pred-nomask-weight 1 --num-updates 5000",
    "long-crops": "--crop-duration 15.625",
    "half-batch": "--batch-duration 20 --num-updates 2000",
    "double-rate": "--base-lr 0.1",
    "muon": "--optimizer muon",
}
LABELS = {"mfcc": "--features mfcc", "100-clusters": "--num-clusters 100"}
TEACHERS = ("second-round", "finetuned-teacher", "outside-teacher")
PROBED = ("pretrained", *PRETRAINING, *LABELS, *TEACHERS)
TRIALS = (*FROM_SCRATCH, *FINETUNING, *PRETRAINING, *LABELS, *TEACHERS)


@dataclass(frozen=True)
class Trials:
    librispeech: Path
    runner: StageRunner

    def finetuned(self, name: str) -> Result:
        flags = (FROM_SCRATCH | FINETUNING).get(name, _SCALE)
        return self.runner.finetune(self._tuning_set(), self._encoder(name), f"{_START} {flags}")

    def probed(self, name: str) -> Result:
        return self.runner.finetune(self._tuning_set(), self._encoder(name), _PROBE)

    def _tuning_set(self) -> Path:
        return read_speech(self.librispeech, self.runner.folder / "read-20-tuning", 20, tuning=True)

    def _encoder(self, name: str) -> Result | None:
        runner = self.runner
        if name in FROM_SCRATCH:
            return None
        audio = read_speech(self.librispeech, runner.folder / "read-20", 20, tuning=False)
        if name in FINETUNING:
            return runner.pretrain(audio, runner.labels(audio), _PRETRAINING)
        if name == "outside-teacher":  # On a CPU, it takes an hour for all of the audio.
            fifth = read_speech(self.librispeech, runner.folder / "read-fifth-tuning", 20, tuning=True, audio_every=5)
            return runner.pretrain(fifth, runner.labels(fifth, _TEACHER), _SHORT_PRETRAINING)
        teacher = None
        if name in TEACHERS:
            teacher = self._encoder("pretrained") if name == "second-round" else self.finetuned("pretrained")
        labels = runner.labels(audio, LABELS.get(name, ""), teacher)
        return runner.pretrain(audio, labels, f"{_SHORT_PRETRAINING} {PRETRAINING.get(name, '')}")


def main(librispeech: str, out: str, *names: str) -> None:
    if unknown := set(names) - set(TRIALS):
        sys.exit(f"There is no trial {min(unknown)}. Give some of: {' '.join(TRIALS)}")
    trials = Trials(Path(librispeech), StageRunner(Path(out)))
    for name in names or TRIALS:
        result = trials.finetuned(name)
        probe = f"; probe CER {trials.probed(name)['cer']:.1f}%" if name in PROBED else ""
        figures = f"CER {rate_with_interval(result, 'cer')}, validation loss {result['valid_loss']:.2f}"
        print(f"{name}: {figures}{probe}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
