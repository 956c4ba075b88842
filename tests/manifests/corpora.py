"""Small corpora, and the two commands run on them in this process."""

import gzip
import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from manifests import check, prepare
from tests.support import call


def run(command, *words):
    return call(command.main, *words, "--json")


def run_prepare(out, *words):
    outcome = run(prepare.COMMAND, *words, "--manifest-dir", out)
    assert outcome.status == 0, outcome.messages
    return outcome


def run_check(*words):
    return run(check.COMMAND, *words)


def refusal(out, *words):
    """The one message of a refused run, which must have left nothing behind."""
    existed = out.exists()
    outcome = run(prepare.COMMAND, *words, "--manifest-dir", out)
    assert outcome.status == 2 and outcome.messages.count("error: ") == 1, outcome.messages
    assert out.exists() == existed
    return outcome.messages


def entries(out, splits=("train", "dev")):
    found = []
    for split in splits:
        with gzip.open(out / f"cuts_{split}.jsonl.gz") as file:
            found += map(json.loads, file)
    return found


class Seen(NamedTuple):
    file: str
    start: float
    duration: float
    text: str | None
    speaker: str | None


def cuts_of(out, splits=("train", "dev")):
    cuts = {}
    for entry in entries(out, splits):
        said = (entry["supervisions"] or [{}])[0]
        text = " ".join(each.get("text") or "" for each in entry["supervisions"]).strip() or None
        name = Path(entry["recording"]["sources"][0]["source"]).name
        cuts[entry["id"]] = Seen(name, entry["start"], entry["duration"], text, said.get("speaker"))
    return cuts


def prepared(out, *words):
    run_prepare(out, *words)
    return cuts_of(out)


def noise(seconds, rate=16000, channels=1, seed=0):
    return np.random.default_rng(seed).uniform(-0.3, 0.3, (round(seconds * rate), channels)).astype(np.float32)


def write_audio(path, seconds=1.0, rate=16000, channels=1, samples=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = zlib.crc32("/".join(path.parts[-3:]).encode())  # Equal files would count as one recording.
    soundfile.write(path, noise(seconds, rate, channels, seed) if samples is None else samples, rate, **options)
    return path


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def write_lines(path, records):
    text = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def recording(audio, seconds=1.0, rate=16000, kind="file", **extra):
    source = {"type": kind, "channels": [0], "source": str(audio)}
    sizes = {"sampling_rate": rate, "num_samples": round(seconds * rate), "duration": seconds}
    return {"id": Path(str(audio)).stem, "sources": [source], **sizes, **extra}


def supervision(name, start, duration, text, recording_id="r", **extra):
    times = {"start": start, "duration": duration}
    return {"id": name, "recording_id": recording_id, **times, "channel": 0, "text": text, **extra}


def lhotse_cut(name, audio, seconds=1.0, text=None, **fields):
    said = [supervision(name, 0.0, seconds, text)] if text else []
    cut = {"id": name, "start": 0.0, "duration": seconds, "channel": 0, "supervisions": said}
    return cut | {"recording": recording(audio, seconds), "type": "MonoCut"} | fields


def write_corpus(root, files):
    """`files` maps a path to its text, to a list of lines or JSON records, or to the seconds of its audio."""
    for name, content in files.items():
        if isinstance(content, int | float):
            write_audio(root / name, content, **({"format": "WAV"} if name.endswith(".WAV") else {}))
        elif isinstance(content, str):
            write(root / name, content)
        else:
            write(root / name, "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in content))
    return root


def splits_of(out):
    """For each cuts file, the transcript of each audio file's stem."""
    names = (path.name.removeprefix("cuts_").removesuffix(".jsonl.gz") for path in out.glob("cuts_*"))
    return {name: {Path(cut.file).stem: cut.text for cut in cuts_of(out, [name]).values()} for name in names}
