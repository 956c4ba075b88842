"""Recognise the audio of dev and test wherever it turns up again. `prepare` and `check` share this guard."""

import filecmp
import math
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain

from msgspec.structs import replace

from zipssl.audio.io import LENGTH_TOLERANCE_S
from zipssl.data.cut import Cut, file_stem
from zipssl.data.lhotse_format import entry_of, plain_parts, spans_of, typed
from zipssl.errors import AudioError
from zipssl.storage.address import as_member, is_local_file, split_container
from zipssl.storage.content import read_content
from zipssl.urls import is_url

_SAMPLED_BYTES = 1 << 16


class HeldOutAudio:
    """A file is known by its path, through links, and by its bytes, so that a renamed copy is found too.

    A converted copy is known by having the same name and length, in another format or at another rate.
    """

    def __init__(self, held_out: Iterable[Cut], train: Iterable[Cut]) -> None:
        self._real_folder = lru_cache(1024)(os.path.realpath)
        self._cuts: dict[str, list[Cut]] = {}  # by real path
        self._by_name: dict[tuple[str, int], dict[str, tuple[str, int]]] = {}  # (stem, ms) -> real path -> format
        self._checksums: dict[str, tuple[int, int] | None] = {}
        for cut in chain.from_iterable(map(_speech_parts, held_out)):
            self._cuts.setdefault(path := self._real_path(cut.audio), []).append(cut)
            self._checksums[path] = cut.checksum
            if named := _name_and_format(cut):
                self._by_name.setdefault(named[0], {})[path] = named[1]
            for file in {*cut.files()} - {cut.audio}:  # A command may have taken any part of its input.
                whole = replace(cut, start_s=0.0, duration_s=math.inf, channel=None) if cut.inputs else cut
                self._cuts.setdefault(self._real_path(file), []).append(whole)
        self._by_size: dict[int, list[str]] = {}
        for path in self._cuts:
            self._by_size.setdefault(_size(path, self._checksums.get(path)), []).append(path)
        self._by_sample = cache(self._group_by_sample)  # Held-out files are opened only if a size recurs in train.
        self._copies_of = lru_cache(64)(self._find_copies)
        self.is_placeholder = self._is_placeholder(train)

    def shared_with(self, cut: Cut) -> list[tuple[Cut, Cut]]:
        """Each part of the cut, with each held-out cut that comes from the same recording."""
        return [(part, other) for part in plain_parts(cut) for other in self._from_same_recording(part)]

    def _from_same_recording(self, cut: Cut) -> list[Cut]:
        paths = [self._real_path(path) for path in (cut.audio, cut.original) if path]
        paths += [] if self.is_placeholder else self._copies_of(cut.audio, cut.checksum)
        if (named := _name_and_format(cut)) and not self.is_placeholder:
            paths += [path for path, form in self._by_name.get(named[0], {}).items() if form != named[1]]
        return [other for path in dict.fromkeys(paths) for other in self._cuts.get(path, ())]

    def _is_placeholder(self, train: Iterable[Cut]) -> bool:
        """Whether dummy files were repeated through train and held-out sets alike, to try the commands."""
        first_copies: dict[str, str] = {}
        repeats = False
        for cut in train:
            if not (originals := self._copies_of(cut.audio, cut.checksum)):
                return False
            repeats |= first_copies.setdefault(originals[0], cut.audio) != cut.audio
        return repeats

    def _real_path(self, audio: str) -> str:
        if not is_local_file(audio):
            container, rest = split_container(audio)
            return audio if is_url(audio) else self._real_path(container) + rest
        folder, slash, name = audio.replace("\0", "").rpartition("/")
        return os.path.realpath(audio) if os.path.islink(audio) else f"{self._real_folder(folder + slash)}/{name}"

    def _group_by_sample(self, size: int) -> dict[int | None, list[str]]:
        groups: dict[int | None, list[str]] = {}
        for path in self._by_size[size]:
            groups.setdefault(_sample_hash(path, self._checksums.get(path)), []).append(path)
        return groups

    def _find_copies(self, audio: str, checksum: tuple[int, int] | None) -> list[str]:
        size = _size(audio, checksum)
        if not size or size not in self._by_size or (sample := _sample_hash(audio, checksum)) is None:
            return []
        return [path for path in self._by_sample(size).get(sample, ()) if _have_same_bytes(path, audio)]


def checksum_of(content: bytes) -> tuple[int, int]:
    """The size, and a hash of the middle. With it, audio in an archive need not be fetched to look for copies."""
    start = max(0, len(content) - _SAMPLED_BYTES) // 2
    return len(content), zlib.crc32(content[start : start + _SAMPLED_BYTES])


def _speech_parts(cut: Cut) -> list[Cut]:
    """Of a mix, the main track and those with words. Its noise may well be that of the train set."""
    if not cut.is_rendered:
        return [replace(cut, entry=None)]
    leaves = [leaf for leaf, _, _ in typed(entry_of(cut)).leaves() if not leaf.is_padding]
    spoken = leaves[:1] + [leaf for leaf in leaves[1:] if any(each.text for each in leaf.said())]
    return [replace(span, id=cut.id, split=cut.split) for leaf in spoken for span in spans_of(leaf)]


def overlap(one: Cut, other: Cut) -> bool:
    """Whether two cuts of one recording share samples, beyond the rounding of their times."""
    durations_s = one.duration_s or 0.0, other.duration_s or 0.0
    shared_s = min(one.start_s + durations_s[0], other.start_s + durations_s[1]) - max(one.start_s, other.start_s)
    shares_channel = one.channel is None or other.channel is None or one.channel == other.channel
    return shares_channel and shared_s > min(LENGTH_TOLERANCE_S, min(durations_s) / 2)


def _name_and_format(cut: Cut) -> tuple[tuple[str, int], tuple[str, int]] | None:
    """((stem, milliseconds), (extension, rate)), or None for a name such as 1.wav, which unrelated files share."""
    if cut.info is None or cut.original or (stem := file_stem(cut.audio)).isdigit():
        return None
    return (stem, round(cut.info.duration_s * 1000)), (cut.audio.rpartition(".")[2].lower(), cut.info.sample_rate)


def _size(path: str, checksum: tuple[int, int] | None) -> int:
    """0 where it would take a request to know."""
    if checksum or is_url(path):
        return checksum[0] if checksum else 0
    if member := as_member(path):
        return 0 if member.kind == "row" else member.where[1]
    with suppress(OSError, ValueError):
        return os.path.getsize(path)
    return 0


def _sample_hash(path: str, checksum: tuple[int, int] | None) -> int | None:
    """Of the middle of the file only, since in some corpora every file has the same size. None if it is unreadable."""
    with suppress(OSError, AudioError):
        if checksum or not is_local_file(path):
            return (checksum or checksum_of(read_content(path)))[1]
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - _SAMPLED_BYTES) // 2)
            return zlib.crc32(file.read(_SAMPLED_BYTES))
    return None


def _have_same_bytes(one: str, other: str) -> bool:
    if is_local_file(one) and is_local_file(other):
        return os.path.samefile(one, other) or filecmp.cmp(one, other, False)
    return one == other or read_content(one) == read_content(other)
