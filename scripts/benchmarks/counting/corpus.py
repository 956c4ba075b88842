"""A corpus with LibriSpeech's lengths and rate of words. Its audio is noise, since only shapes are counted."""

import json
from pathlib import Path

import numpy as np
import soundfile

from manifests.output import cuts_writer
from scripts.benchmarks.random_labels import write_random_labels
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import cuts_path_of

# Every twentieth quantile of the lengths in train-clean-5.
_QUANTILES_S = (
    *(1.9, 4.1, 6.3, 8.6, 10, 11.3, 12.3, 12.7, 13.2, 13.6, 13.9),
    *(14.2, 14.5, 14.7, 14.9, 15.2, 15.4, 15.5, 15.8, 16, 17.3),
)
_NUM_CUTS = {"train": 28_000, "dev": 8}  # as in train-clean-100
_TRANSCRIBED_CUTS, _WORDS_PER_S = 3000, 2.7


def write_corpus(folder: Path) -> None:
    rng, audio, longest_s = np.random.default_rng(0), folder / "noise.wav", int(_QUANTILES_S[-1]) + 1
    soundfile.write(audio, rng.normal(0, 0.1, longest_s * SAMPLE_RATE), SAMPLE_RATE)
    source = {"type": "file", "channels": [0], "source": str(audio)}
    recording = {"id": "noise", "sources": [source], "sampling_rate": SAMPLE_RATE, "duration": longest_s}
    recording["num_samples"] = longest_s * SAMPLE_RATE
    words = np.array(["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 7))) for _ in range(1000)])
    for split, count in _NUM_CUTS.items():
        durations_s = np.quantile(_QUANTILES_S, rng.random(count)).round(2).tolist()
        with cuts_writer(cuts_path_of(folder, split)) as file:
            for index, duration_s in enumerate(durations_s):
                span = {"id": f"{split}-{index}", "start": 0, "duration": duration_s, "channel": 0}
                text = " ".join(rng.choice(words, round(_WORDS_PER_S * duration_s)))
                supervisions = [span | {"recording_id": "noise", "text": text}] * (index < _TRANSCRIBED_CUTS)
                cut = span | {"supervisions": supervisions, "recording": recording, "type": "MonoCut"}
                file.write(json.dumps(cut).encode() + b"\n")
        write_random_labels(folder, split, rng)
