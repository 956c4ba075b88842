"""The faults that one cut can have on its own."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from zipssl.audio.io import LENGTH_TOLERANCE_S, AudioInfo, NotFiniteError, probe_audio
from zipssl.data.cut import Cut
from zipssl.data.lhotse_audio import stream_cut
from zipssl.data.lhotse_format import LhotseCut, plain_parts
from zipssl.errors import AudioError, MissingAudioError
from zipssl.storage.address import split_container, without_place

_SILENT_RANGE = 2e-4  # From lowest to highest sample: dither on 16-bit silence, about -80 dB.


class Fault(NamedTuple):
    kind: str
    message: str


def supervision_faults(entry: LhotseCut) -> Iterator[Fault]:
    duration_s = entry.duration or 0.0
    for supervision in entry.supervisions or ():
        if not supervision.lies_inside(duration_s):
            span = f"{supervision.start:.2f} s to {supervision.start + supervision.duration:.2f} s"
            message = f"cut {entry.id} lasts {duration_s:.2f} s, but supervision {supervision.id} runs from {span}."
            yield Fault("supervision outside cut", message)


def audio_faults(entry: LhotseCut, cut: Cut, read_samples: bool) -> Iterator[Fault]:
    try:
        for part in plain_parts(cut):
            info = _probe(part.audio, _changed_ns(part.audio))
        if not cut.is_rendered:
            yield from _header_faults(entry, cut, info)
            cut = replace(cut, duration_s=min(cut.duration_s or 0.0, info.duration_s - cut.start_s))
        if read_samples and (cut.duration_s or 0.0) > 0 and _is_silent(cut):
            yield Fault("silence", f"cut {cut.id} of {without_place(cut.audio) or 'padding'} is silent.")
    except MissingAudioError as error:
        yield Fault("missing audio", f"cut {cut.id}: {error.cause.removeprefix('The audio file ')}")
    except AudioError as error:
        yield Fault("NaN" if isinstance(error, NotFiniteError) else "unreadable audio", f"cut {cut.id}: {error.cause}")


def _changed_ns(audio: str) -> int:
    with suppress(OSError, ValueError):
        return os.stat(split_container(audio)[0]).st_ctime_ns
    return 0


@lru_cache(1 << 14)
def _probe(audio: str, _changed_ns: int) -> AudioInfo:
    return probe_audio(audio)


def _header_faults(entry: LhotseCut, cut: Cut, info: AudioInfo) -> Iterator[Fault]:
    assert entry.recording is not None and cut.duration_s is not None
    name, declared_s = f"cut {cut.id}: {cut.audio}", [entry.recording.duration]
    if cut.info and cut.info.sample_rate != info.sample_rate:
        yield Fault("wrong rate", f"{name} is at {info.sample_rate} Hz, not the declared {cut.info.sample_rate} Hz.")
    elif cut.info:
        declared_s.append(cut.info.duration_s)
    worst_s = max(declared_s, key=lambda seconds: abs(seconds - info.duration_s))
    if abs(worst_s - info.duration_s) > LENGTH_TOLERANCE_S:
        yield Fault("wrong duration", f"{name} lasts {info.duration_s:.2f} s, not the declared {worst_s:.2f} s.")
    elif (end_s := cut.start_s + cut.duration_s) > info.duration_s + LENGTH_TOLERANCE_S:
        yield Fault("wrong duration", f"{name} lasts {info.duration_s:.2f} s, but the cut ends at {end_s:.2f} s.")
    if cut.channel is not None and cut.channel >= info.num_channels:
        raise AudioError(f"{cut.audio} has no channel {cut.channel}.", "")


def _is_silent(cut: Cut) -> bool:
    blocks = stream_cut(cut)
    # Every block is read, even after a loud one, to find any NaN.
    return max((float(np.ptp(block)) for block in blocks if len(block)), default=0.0) < _SILENT_RANGE
