"""Audio from a pipe, as soon as it arrives: a WAV stream, or raw 16-bit samples."""

import io
import re
import struct
from collections.abc import Iterator

import numpy as np
import soundfile

from zipssl.errors import AudioError

_READ_BYTES = 1 << 15
_LONGEST_HEADER_BYTES = 1 << 20
_UNKNOWN_FROM_BYTES = 0x7FFF0000  # Programs that write to a pipe put 0, or about 2 or 4 GB, for the length.
_SAMPLE_BYTES = {"PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_OTHER_FORMAT = re.compile(
    rb"fLaC|OggS|ID3[\2-\4]|FORM|\.snd|NIST|RIF[FX]|riff|caff|#!AMR|\x1aE\xdf\xa3|....ftyp", re.DOTALL
)
_REMEDY = "Send WAV or raw 16-bit samples, as from `ffmpeg -i SOURCE -f wav -`."


def read_pipe(pipe: io.BufferedIOBase, raw_rate: int) -> Iterator[tuple[np.ndarray, int]]:
    """Mono blocks, each with its sample rate. `raw_rate` is that of audio without a header."""
    pending = pipe.read(12)
    rate, channels, subtype, bytes_left = raw_rate, 1, "PCM_16", None
    if not pending:
        raise AudioError("The pipe closed before any audio came.", "Check the program that writes to it.")
    if pending[:4] in (b"RIFF", b"RF64") and pending[8:] == b"WAVE":
        (rate, channels, subtype, bytes_left), pending = _read_wav_header(pipe), b""
    elif _OTHER_FORMAT.match(pending):
        raise AudioError("The pipe holds a compressed or unknown format, which cannot be read as it arrives.", _REMEDY)
    frame_bytes = channels * _SAMPLE_BYTES[subtype]
    while True:
        if whole := len(pending) // frame_bytes * frame_bytes:
            layout = {"samplerate": rate, "channels": channels, "subtype": subtype, "endian": "LITTLE"}
            block = soundfile.read(io.BytesIO(pending[:whole]), dtype="float32", always_2d=True, format="RAW", **layout)
            yield block[0].mean(axis=1), rate
        if not (data := pipe.read1(_READ_BYTES if bytes_left is None else min(_READ_BYTES, bytes_left))):
            return
        pending, bytes_left = pending[whole:] + data, None if bytes_left is None else bytes_left - len(data)


def _read_wav_header(pipe: io.BufferedIOBase) -> tuple[int, int, str, int | None]:
    """Read up to the samples. Return their rate, channels and libsndfile subtype, and their size if it is known."""
    format_chunk, header_bytes = b"", 0
    while len(head := pipe.read(8)) == 8:
        name, size = struct.unpack("<4sI", head)
        if name == b"data":
            body = b"WAVE" + format_chunk + b"data" + bytes(4)
            try:
                info = soundfile.info(io.BytesIO(b"RIFF" + struct.pack("<I", len(body)) + body))
            except soundfile.SoundFileError:
                break
            if info.subtype not in _SAMPLE_BYTES:
                raise AudioError(f"The pipe holds {info.subtype_info}, which cannot be read as it arrives.", _REMEDY)
            return info.samplerate, info.channels, info.subtype, size if 0 < size < _UNKNOWN_FROM_BYTES else None
        if (header_bytes := header_bytes + 8 + size) > _LONGEST_HEADER_BYTES:
            break
        content = pipe.read(size + size % 2)
        format_chunk = head + content if name == b"fmt " else format_chunk
    raise AudioError("The WAV header in the pipe is damaged or cut short.", _REMEDY)
