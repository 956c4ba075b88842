"""Synthesise the demo corpus with espeak-ng: `python -m scripts.make_demo_corpus`."""

import csv
import io
import random
import subprocess
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from zipssl.audio.io import resample
from zipssl.audio.rates import SAMPLE_RATE

FOLDER = Path(__file__).resolve().parents[1] / "zipssl/tools/demo_corpus"
VOICES = [f"{accent}+{variant}" for accent in ("en-us", "en-gb") for variant in ("m1", "m2", "m3", "f1", "f2", "f3")]
UTTERANCES_PER_VOICE = {"transcribed": 20, "untranscribed": 36, "dev": 8}
SLOTS = [
    ["move", "paint", "lift", "count", "bring", "drop"],
    ["two", "three", "four", "five", "seven", "nine"],
    ["red", "green", "blue", "white", "yellow", "small"],
    ["boxes", "chairs", "lamps", "tables", "books", "cups"],
    ["now", "again", "please", "today", "slowly", "outside"],
]
_GAP_SAMPLES = SAMPLE_RATE // 10


def speak(text: str, voice: str, rng: random.Random) -> NDArray[np.float32]:
    speed, pitch = rng.randint(150, 190), rng.randint(35, 65)
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", str(speed), "-p", str(pitch), text]
    samples, rate = soundfile.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    return resample(np.trim_zeros(samples), rate, SAMPLE_RATE) * rng.uniform(0.4, 0.9)


def main() -> None:
    rng, noise = random.Random(0), np.random.default_rng(0)
    said: set[str] = set()
    tables: dict[str, list[list[str]]] = {"train": [], "dev": []}
    for kind, count in UTTERANCES_PER_VOICE.items():
        for voice in VOICES:
            # One recording for many utterances: a file's headers would cost as much as its speech.
            name, pieces, start = f"{kind}-{voice.replace('+', '-')}.opus", [], 0
            for _ in range(count):
                while (text := " ".join(map(rng.choice, SLOTS))) in said:
                    pass
                said.add(text)
                pieces.append(np.pad(speak(text, voice, rng), _GAP_SAMPLES))
                times = [f"{edge / SAMPLE_RATE:.2f}" for edge in (start, start + len(pieces[-1]) - _GAP_SAMPLES // 5)]
                tables["dev" if kind == "dev" else "train"].append(
                    [name, *times, voice, text * (kind != "untranscribed")]
                )
                start += len(pieces[-1])
            audio = np.concatenate(pieces) + noise.normal(0, 0.002, start)
            soundfile.write(FOLDER / name, audio, SAMPLE_RATE, "OPUS", format="OGG", compression_level=0.975)
    for split, rows in tables.items():
        with open(FOLDER / f"{split}.tsv", "w", newline="") as file:
            writer = csv.writer(file, delimiter="\t", lineterminator="\n")
            writer.writerows([["path", "start", "end", "speaker", "text"], *rows])


if __name__ == "__main__":
    main()
