"""Does noise in pretraining pay? `python -m scripts.experiments.noise LIBRISPEECH_DIR OUT [TRIAL...]`

Each encoder is fine-tuned on clean speech, and scored on three other speakers: clean, and under two kinds of noise.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile

from scripts.experiments.corpora import prepare_rows, read_speech
from scripts.experiments.longer import FINETUNING, PRETRAINING
from scripts.experiments.runner import StageRunner
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus, cuts_path_of
from zipssl.tools.stages import run_stage

TRIALS = {"clean": "", "overlap": "--overlap-prob 0.2"}
SNR_DB = 10


def noisy_copy(dev: Corpus, folder: Path, make_noise: Callable[[int, np.random.Generator], np.ndarray]) -> Path:
    folder.mkdir(exist_ok=True)
    rows = []
    for row in range(len(dev)):
        speech = dev.load_audio(row)
        noise = make_noise(len(speech), np.random.default_rng(row))
        gain = np.linalg.norm(speech) / np.linalg.norm(noise) * 10 ** (-SNR_DB / 20)
        soundfile.write(path := folder / f"{row}.wav", speech + gain * noise, SAMPLE_RATE, "FLOAT")
        rows.append((path, str(row), dev.text(row) or ""))
    return cuts_path_of(prepare_rows(folder, rows[:1], rows[1:]), "dev")


def pink_noise(num_samples: int, rng: np.random.Generator) -> np.ndarray:
    spectrum = np.fft.rfft(rng.standard_normal(num_samples))
    hertz = np.fft.rfftfreq(num_samples, 1 / SAMPLE_RATE)
    return np.fft.irfft(spectrum / np.sqrt(np.maximum(hertz, 50)), num_samples)


def main(librispeech: str, out: str, *trials: str) -> None:
    runner = StageRunner(Path(out))
    audio = read_speech(Path(librispeech), runner.folder / "read-20", 20, tuning=False)
    tuning = read_speech(Path(librispeech), runner.folder / "tuning-5", 5, tuning=True)
    dev, unheard = Corpus.of_split(tuning, "dev"), Corpus.of_split(audio, "dev")

    def another_speaker(num_samples: int, rng: np.random.Generator) -> np.ndarray:
        return np.resize(unheard.load_audio(int(rng.integers(len(unheard)))), num_samples)

    noises = {"speech": another_speaker, "pink": pink_noise}
    noisy = {name: noisy_copy(dev, runner.folder / f"noisy-{name}", noise) for name, noise in noises.items()}
    for trial in trials or TRIALS:
        encoder = runner.pretrain(audio, runner.labels(audio), f"{PRETRAINING} {TRIALS[trial]}")
        model = runner.finetune(tuning, encoder, FINETUNING)
        scores = {"clean": model["cer"]} | {
            name: run_stage("decode", ["--checkpoint", model["checkpoint"], "--cuts", cuts])["cer"]
            for name, cuts in noisy.items()
        }
        print(f"{trial}: validation loss {encoder['valid_loss']:.3f}, CER {scores}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
