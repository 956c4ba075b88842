"""A script that decodes with sherpa-onnx. It has a process of its own, since sherpa-onnx exits on a bad model.

Arguments: the name of an `OfflineRecognizer` constructor, and its keywords as JSON. Standard input: 16 kHz clips, as
consecutive .npy arrays. It prints, as JSON, their texts and the processor time that decoding took on one thread.
"""

import json
import sys
import time
from contextlib import suppress

import numpy as np
import sherpa_onnx

SAMPLE_RATE = 16_000  # zipssl may not be importable here
SHORTEST_SAMPLES = 400  # sherpa-onnx raises on a clip that gives its model no frame

if __name__ == "__main__":
    recognizer = getattr(sherpa_onnx.OfflineRecognizer, sys.argv[1])(num_threads=1, **json.loads(sys.argv[2]))
    texts, started = [], time.process_time()
    with suppress(EOFError):
        while True:
            clip, stream = np.load(sys.stdin.buffer), recognizer.create_stream()
            if len(clip) >= SHORTEST_SAMPLES:
                stream.accept_waveform(SAMPLE_RATE, clip)
                recognizer.decode_stream(stream)
            texts.append(" ".join(stream.result.text.split()))
    print(json.dumps([texts, time.process_time() - started]))
