"""The audio of a cut that is not plain. lhotse mixes and transforms it, from samples that we read for it.

So lhotse opens no path itself: its readers would put some into a shell command, and would reach any host.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from zipssl.audio.decoder import open_decoder
from zipssl.audio.io import join_blocks, stream_audio, to_mono_16k, to_samples
from zipssl.data.cut import Cut
from zipssl.data.lhotse_format import entry_of
from zipssl.data.lhotse_sources import audio_only, sources_in
from zipssl.errors import AudioError, UserError

if TYPE_CHECKING:
    from lhotse.cut import Cut as LhotseObject

_WINDOW_S = 600.0  # of a long cut that is streamed
_IMPORTING = threading.Lock()  # lhotse's modules import each other in circles, which two threads cannot do at once.


def load_rendered(cut: Cut, locate: Callable[[str], str] = str) -> np.ndarray:
    """As `read_audio` gives a plain cut."""
    samples, rate = render(cut, locate)
    return join_blocks(to_mono_16k([samples], rate, f"cut {cut.id}"), cut.duration_s)


def stream_cut(cut: Cut) -> Iterator[np.ndarray]:
    """The audio of any measured cut at 16 kHz, in blocks."""
    assert cut.duration_s is not None
    if not cut.is_rendered:
        yield from stream_audio(cut.audio, cut.start_s, cut.duration_s, cut.channel)
    elif "start" not in entry_of(cut):
        yield load_rendered(cut)
    else:
        for done_s in np.arange(0, cut.duration_s, _WINDOW_S).tolist():
            left_s = min(cut.duration_s - done_s, _WINDOW_S)
            yield load_rendered(replace(cut, start_s=cut.start_s + done_s, duration_s=left_s))


def render(cut: Cut, locate: Callable[[str], str] = str) -> tuple[np.ndarray, int]:
    """lhotse's `load_audio()`, as (samples, channels), and its rate."""
    with _IMPORTING:
        from lhotse.cut.set import deserialize_cut

    entry, faults = audio_only(entry_of(cut)), list[UserError]()
    for _, source in sources_in(entry):
        source["type"] = "vetted"  # lhotse refuses this type, should any source escape `_replace_sources`.
    try:
        loadable = deserialize_cut(entry)
        _replace_sources(loadable, lambda source: _Source(locate(source.source), source.channels, faults))
        return np.ascontiguousarray(loadable.load_audio().T, np.float32), loadable.sampling_rate
    except Exception as error:  # lhotse reports with assertions, and wraps what a source raises.
        if faults:
            raise faults[0] from None
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        remedy = "Install what it asks for, correct the cut, or store its audio with CutSet.save_audios."
        raise AudioError(f"lhotse cannot load cut {cut.id} ({reason}).", remedy) from None


@dataclass(frozen=True)
class _Source:
    """Takes the place of lhotse's AudioSource."""

    source: str
    channels: list[int]
    faults: list[UserError]
    has_video = False

    def load_audio(self, offset: float = 0.0, duration: float | None = None, **_: object) -> np.ndarray:
        """(channels, samples). lhotse decides what to do about a file that is a little short."""
        try:
            with open_decoder(self.source, None if duration is None else offset + duration) as decoder:
                rate, empty = decoder.sound.samplerate, np.zeros((0, decoder.sound.channels), np.float32)
                count = None if duration is None else to_samples(duration, rate)
                return np.concatenate([empty, *decoder.blocks(to_samples(offset, rate), count)]).T
        except UserError as error:
            self.faults.append(error)
            raise RuntimeError(error.cause) from None


def _replace_sources(part: "LhotseObject | None", replacement: Callable[[_Source], _Source]) -> None:
    """In a cut or a recording, with its tracks and impulse responses."""
    if part is None:
        return
    fields = vars(part)
    if "sources" in fields:
        fields["sources"] = list(map(replacement, fields["sources"]))
    tracks, transforms = fields.get("tracks") or (), fields.get("transforms") or ()
    responses = (getattr(transform, "rir", None) for transform in transforms)
    for inner in (fields.get("recording"), *(track.cut for track in tracks), *responses):
        _replace_sources(inner, replacement)
