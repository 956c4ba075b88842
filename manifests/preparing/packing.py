"""`prepare --pack`: the cuts' audio in Shar archives, with exactly the samples that they had."""

import io
import os
import tarfile
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
import numpy as np
import soundfile
from msgspec.structs import replace

from manifests.output import cuts_writer
from manifests.preparing.entries import output_entry, replace_recording
from zipssl.audio.decoder import open_decoder, open_sound
from zipssl.audio.io import AudioInfo, span_blocks, to_samples
from zipssl.data.cut import Cut, speaker_group_of
from zipssl.data.lhotse_audio import render
from zipssl.data.lhotse_format import plain_entry, typed
from zipssl.data.lhotse_sources import TAR_RANGE, RawEntry
from zipssl.files import atomic_write
from zipssl.storage.address import Member
from zipssl.storage.content import read_content

SHARD_CUTS = 1000  # as in lhotse
_MAX_FLAC_CHANNELS, _MAX_FLAC_RATE = 8, 655_350


class Packed(NamedTuple):
    content: bytes
    suffix: str
    info: AudioInfo


def pack_audio(cut: Cut) -> Packed:
    """A whole file as it is. Anything else is decoded, and stored without loss. Raises AudioError."""
    assert cut.info is not None and cut.duration_s is not None
    if cut.is_rendered:
        return _encode(*render(cut))
    rate, num_samples, num_channels = cut.info
    is_whole = cut.start_s == 0 and to_samples(cut.duration_s, rate) == num_samples
    if is_whole and (cut.channel is None or num_channels == 1):
        content = read_content(cut.audio)
        if sound := open_sound(io.BytesIO(content)):
            with sound:
                return Packed(content, "opus" if sound.subtype == "OPUS" else sound.format.lower(), cut.info)
    with open_decoder(cut.audio, cut.start_s + cut.duration_s) as decoder:
        blocks = list(span_blocks(decoder, cut.start_s, cut.duration_s, cut.channel))
        return _encode(np.concatenate(blocks or [np.zeros((0, 1), np.float32)]), decoder.sound.samplerate)


def _encode(samples: np.ndarray, rate: int) -> Packed:
    """As FLAC if the samples have 24 bits at most, and otherwise as floats."""
    file, info = io.BytesIO(), AudioInfo(rate, *samples.shape)
    fits_flac = info.num_channels <= _MAX_FLAC_CHANNELS and rate <= _MAX_FLAC_RATE and info.num_samples
    for bits in (16, 24) if fits_flac else ():
        levels = samples * 2.0 ** (bits - 1)
        if np.array_equal(levels, np.rint(levels).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)):
            soundfile.write(file, levels.astype(np.int32) << (32 - bits), rate, f"PCM_{bits}", format="FLAC")
            return Packed(file.getvalue(), "flac", info)
    from scipy.io import wavfile  # libsndfile would write the time of day into the file.

    wavfile.write(file, rate, samples)
    return Packed(file.getvalue(), "wav", info)


class SharWriter:
    """Writes into `folder`, which is then moved to `final`."""

    def __init__(self, folder: Path, final: Path) -> None:
        self._folder, self._final = folder, Path(os.path.abspath(final))
        self._shard, self._count = ExitStack(), 0
        self._cuts: IO[bytes]
        self._tar: tarfile.TarFile

    def close(self) -> None:
        self._shard.close()

    def add(self, cut: Cut, packed: Packed, file_names_clash: bool) -> RawEntry:
        """Returns the entry that reads the cut from the archive."""
        number = f"{self._count // SHARD_CUTS:06d}"
        if self._count % SHARD_CUTS == 0:
            self._shard.close()
            self._cuts = self._shard.enter_context(cuts_writer(self._folder / f"cuts.{number}.jsonl.gz"))
            file = self._shard.enter_context(atomic_write(self._folder / f"recording.{number}.tar"))
            self._tar = self._shard.enter_context(tarfile.open(fileobj=file, mode="w"))  # noqa: SIM115
        self._count += 1
        name = f"{cut.id}.{packed.suffix}"
        member = Member(str(self._final / f"recording.{number}.tar"), "tar", self._append(name, packed.content), name)
        entry = _as_one_recording(cut, packed.info, str(member), file_names_clash)
        (source,) = entry["recording"]["sources"]
        recording = entry["recording"] | {"sources": [source | {"type": "shar", "source": ""}]}
        self._append(f"{cut.id}.json", msgspec.json.encode(recording) + b"\n")
        in_shard = {key: value for key, value in entry.items() if key != "custom"} | {"recording": recording}
        if custom := {key: value for key, value in entry.get("custom", {}).items() if key != TAR_RANGE}:
            in_shard["custom"] = custom
        self._cuts.write(msgspec.json.encode(in_shard) + b"\n")
        return entry

    def _append(self, name: str, content: bytes) -> tuple[int, int]:
        info = tarfile.TarInfo(name)
        info.size = len(content)
        self._tar.addfile(info, io.BytesIO(content))
        return self._tar.offset - len(content) - -len(content) % tarfile.BLOCKSIZE, len(content)


def _as_one_recording(cut: Cut, info: AudioInfo, address: str, file_names_clash: bool) -> RawEntry:
    if not cut.speaker:
        cut = replace(cut, speaker_group=speaker_group_of(cut))
    entry = output_entry(cut, file_names_clash)
    whole = replace(cut, audio=address, start_s=0.0, channel=None, info=info, is_rendered=False)
    fresh = msgspec.to_builtins(plain_entry(whole))
    if not entry.get("recording"):  # a mix, or padding
        entry = fresh | _flattened(entry)
    replace_recording(entry, fresh["recording"], fresh["channel"], address)
    entry["start"] = 0.0
    return entry


def _flattened(mix: RawEntry) -> RawEntry:
    """The supervisions and custom fields of a mix's tracks, as those of one cut."""
    raws: list[RawEntry] = []
    custom: RawEntry = {}
    pending = [mix := deepcopy(mix)]
    while pending:
        part = pending.pop()
        pending += [track["cut"] for track in reversed(part.get("tracks") or ())]
        for each in part.get("supervisions") or ():
            raws.append(dict(each))
            each["id"] = len(raws) - 1  # Tracks may use one id for different words.
        custom = (part.get("custom") or {}) | custom
    custom.pop("kmeans", None)  # They label one track, and not the mix.
    said = [raws[int(each.id)] | {"start": each.start, "channel": None} for each in typed(mix).said()]
    return {"supervisions": said} | ({"custom": custom} if custom else {})
