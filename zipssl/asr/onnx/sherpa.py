"""A script that decodes with sherpa-onnx. It has a process of its own, since sherpa-onnx exits on a bad model.

Arguments: a recogniser's class, the name of its constructor, and its keywords as JSON. Standard input: 16 kHz clips,
as consecutive .npy arrays. It prints, as JSON, their texts and the processor time that decoding took on one thread.
"""

import json
import sys
import time
from contextlib import suppress

import numpy as np
import sherpa_onnx

SAMPLE_RATE = 16_000  # zipssl may not be importable here
SHORTEST_SAMPLES = 400  # sherpa-onnx raises on a clip that gives its model no frame


def decode_whole(recognizer: sherpa_onnx.OfflineRecognizer, clip: np.ndarray) -> str:
    stream = recognizer.create_stream()
    if len(clip) >= SHORTEST_SAMPLES:
        stream.accept_waveform(SAMPLE_RATE, clip)
        recognizer.decode_stream(stream)
    return stream.result.text


def decode_in_steps(recognizer: sherpa_onnx.OnlineRecognizer, clip: np.ndarray) -> str:
    stream = recognizer.create_stream()
    stream.accept_waveform(SAMPLE_RATE, clip)
    stream.input_finished()
    while recognizer.is_ready(stream):
        recognizer.decode_stream(stream)
    return recognizer.get_result(stream)


if __name__ == "__main__":
    kind, loader, keywords = sys.argv[1:]
    recognizer = getattr(getattr(sherpa_onnx, kind), loader)(num_threads=1, **json.loads(keywords))
    decode = decode_in_steps if kind == "OnlineRecognizer" else decode_whole
    texts, started = [], time.process_time()
    with suppress(EOFError):
        while True:
            texts.append(" ".join(decode(recognizer, np.load(sys.stdin.buffer)).split()))
    print(json.dumps([texts, time.process_time() - started]))
