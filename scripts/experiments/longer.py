"""Trials long enough to rank recognisers: `python -m scripts.experiments.longer LIBRISPEECH_DIR OUT [TRIAL...]`

Each has one transcript in five, and is scored on training speakers whose
transcripts it never sees. TRIAL:SEED takes another seed.
"""

import sys
from pathlib import Path

from scripts.experiments.corpora import read_speech
from scripts.experiments.runner import PLAIN_TINY, StageRunner, rate_with_interval

PRETRAINING, FINETUNING = f"{PLAIN_TINY} --num-updates 3000", "--num-updates 1200"
UNMASKED = f"{PRETRAINING} --pred-nomask-weight 1"
_RUBIK, _ZAPFORMER = "--optimizer rubik --base-lr", f"{PLAIN_TINY} --encoder zapformer"
TRIALS = {
    "plain": (PRETRAINING, FINETUNING),
    "rubik": (f"{PLAIN_TINY} {_RUBIK} 0.06 --num-updates 2550", f"{_RUBIK} 0.06 --num-updates 1020"),
    "zapformer": (f"{_ZAPFORMER} --optimizer scaled-adam --num-updates 2850", "--num-updates 1140"),
    "zapformer-rubik": (f"{_ZAPFORMER} {_RUBIK} 0.08 --num-updates 2400", f"{_RUBIK} 0.08 --num-updates 960"),
    "unmasked-loss": (UNMASKED, FINETUNING),
    "wider": (f"{UNMASKED} --model mini", FINETUNING),
    "finetuned-teacher": (UNMASKED, FINETUNING),
}


def main(librispeech: str, out: str, *names: str) -> None:
    if unknown := {name.partition(":")[0] for name in names} - set(TRIALS):
        sys.exit(f"There is no trial {min(unknown)}. Give some of: {' '.join(TRIALS)}")
    runner = StageRunner(Path(out))
    audio = read_speech(Path(librispeech), runner.folder / "read-20", 20, tuning=False)
    tuning = read_speech(Path(librispeech), runner.folder / "tuning-5", 5, tuning=True)
    for name in names or TRIALS:
        trial, _, seed = name.partition(":")
        pretraining, finetuning = (f"{flags} --seed {seed}" if seed else flags for flags in TRIALS[trial])
        encoder = runner.pretrain(audio, runner.labels(audio), pretraining)
        model = runner.finetune(tuning, encoder, finetuning)
        if trial == "finetuned-teacher":
            encoder = runner.pretrain(audio, runner.labels(audio, teacher=model), pretraining)
            model = runner.finetune(tuning, encoder, finetuning)
        figures = f"validation loss {encoder['valid_loss']:.3f}, CER {rate_with_interval(model, 'cer')}"
        print(f"{name}: {figures}, in {encoder['minutes']:.1f} and {model['minutes']:.1f} min", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
