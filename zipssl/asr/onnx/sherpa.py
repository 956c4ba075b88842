"""Decode with the real sherpa-onnx. It ends its process on a bad model, so it gets a process of its own."""

import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_SAMPLE_RATE = 16_000  # This file runs as a script, which may not be able to import the package.
_SHORTEST_SAMPLES = 400  # sherpa-onnx raises on a clip that gives its model no frame.


class Decoded(NamedTuple):
    texts: list[str]
    seconds: float  # Processor time on one thread, filterbank included and loading left out.


def is_installed() -> bool:
    return importlib.util.find_spec("sherpa_onnx") is not None


def decode(loader: str, arguments: Mapping[str, Any], clips: Iterable[np.ndarray]) -> Decoded:
    """Run OfflineRecognizer.LOADER(**arguments) on 16 kHz clips. A failure raises RuntimeError with its last words."""
    with tempfile.TemporaryFile() as audio:
        for clip in clips:
            np.save(audio, clip)
        audio.seek(0)
        command = [sys.executable, "-P", __file__, loader, json.dumps(arguments, default=str)]
        done = subprocess.run(command, stdin=audio, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"status {done.returncode}: {' '.join(done.stderr.split())[-300:]}")
    return Decoded(*json.loads(done.stdout.splitlines()[-1]))


def _read_clips() -> Iterator[np.ndarray]:
    while True:
        try:
            yield np.load(sys.stdin.buffer)
        except EOFError:
            return


def _serve(loader: str, arguments: Mapping[str, Any]) -> Decoded:
    import sherpa_onnx

    recognizer = getattr(sherpa_onnx.OfflineRecognizer, loader)(num_threads=1, **arguments)
    texts, started = [], time.process_time()
    for clip in _read_clips():
        stream = recognizer.create_stream()
        if len(clip) >= _SHORTEST_SAMPLES:
            stream.accept_waveform(_SAMPLE_RATE, clip)
            recognizer.decode_stream(stream)
        texts.append(" ".join(stream.result.text.split()))
    return Decoded(texts, time.process_time() - started)


if __name__ == "__main__":
    print(json.dumps(_serve(sys.argv[1], json.loads(sys.argv[2]))))
