"""Compare an audio file's header with its bytes, to find joined recordings, missing lengths and lost ends."""

import io
import mmap
import re
import sys
from collections.abc import Iterator
from itertools import pairwise

import soundfile

from zipssl.audio.mpeg import mpeg_parts
from zipssl.audio.part import Part, PartFile

_SLACK_BYTES = 1024  # writers miscount by a header, or append a short tag
_TAG = re.compile(rb"\0?(ID3|APETAGEX)")
_WAV_START = re.compile(rb"RIFF....WAVE", re.DOTALL)
_CHUNK_HEADER = re.compile(rb"\0?(?!RIFF|APET|ID3[\x02-\x04])([ -~]{4})(.{4})", re.DOTALL)
_NOT_ZERO = re.compile(rb"[^\0]")
_FLAC_INFO = 8  # bytes before its block sizes and length
_OGG_HEADER_BYTES, _OGG_FIRST_PAGE = 27, 2


class LengthError(Exception):
    """The file's length cannot be trusted. The message follows the file's name."""


def find_parts(file: io.BufferedReader, sound: soundfile.SoundFile | None) -> list[Part]:
    """The recordings in a file. `sound` is that file in libsndfile, if it opens there."""
    if not file.peek(1):
        return [Part(0, 0)]
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        parts = list(_sized_parts(data))
        if sound is None:
            return parts
        if sound.subtype.startswith("MPEG"):
            return mpeg_parts(data, sound.frames)
        if sound.format == "FLAC":
            return [_flac_part(file, data, Part(*ends)) for ends in pairwise([*_flac_starts(data), len(data)])] or parts
        if sound.format == "OGG":
            return [Part(*ends) for ends in pairwise([*_ogg_starts(data), len(data)])]
        if not sound.frames and len(data) > 8 * _SLACK_BYTES and parts == [Part(0, len(data))]:
            raise LengthError(f"has {len(data):,} bytes, but its header declares no audio")
        return parts


def _sized_parts(data: mmap.mmap) -> Iterator[Part]:
    """For formats whose header gives a size in bytes. A file of any other is one part."""
    start = 0
    while start < len(data):
        if _WAV_START.match(data, start):
            part = _wav_part(data, start)
        else:
            size = _declared_bytes(data, start)
            part = Part(start, _part_end(data, start + size) if size and not _is_placeholder(size) else len(data))
        yield part
        start = part.end


def _part_end(data: mmap.mmap, declared_end: int) -> int:
    """Where the next recording starts, or else the end of the file."""
    num_extra = len(data) - declared_end
    if num_extra < -_SLACK_BYTES:
        raise LengthError(f"is cut short: it has {len(data):,} of its {declared_end:,} bytes")
    if num_extra <= _SLACK_BYTES:
        return len(data)
    if (following := data.find(data[:4], declared_end, declared_end + _SLACK_BYTES)) >= 0:
        return following
    if _TAG.match(data, declared_end) or not _NOT_ZERO.search(data, declared_end):
        return len(data)
    raise LengthError(f"goes on for {num_extra:,} bytes after the end that its header declares")


def _is_placeholder(num_bytes: int) -> bool:
    """A program that writes to a pipe cannot know the size, and declares about the largest that fits."""
    return 0x7F000000 <= num_bytes < 0x80010000 or abs(num_bytes - 2**32) < 0x10000 or num_bytes > 2**62


def _wav_part(data: mmap.mmap, start: int) -> Part:
    chunks = list(_chunks(data, start + 12))
    first, end = next(((first, end) for name, first, end in chunks if name == b"data"), (None, len(data)))
    if first is None:
        return Part(start, len(data))
    last_end = max(chunk_end for _, _, chunk_end in chunks if chunk_end <= max(end, len(data)))
    if not (_is_placeholder(end - first) or first == end == last_end):
        return Part(start, _part_end(data, last_end))
    following = _WAV_START.search(data, first)
    true_end = following.start() if following else len(data)
    if true_end - first >= 2**32:
        raise LengthError("is longer than the 4 GiB that a WAV header can declare")
    # The decoder reads to the end of a file that declares more than it has.
    return Part(start, true_end, corrections=dict.fromkeys(range(first - 4, first), 0xFF) if end < true_end else {})


def _chunks(data: mmap.mmap, position: int) -> Iterator[tuple[bytes, int, int]]:
    """The name of each chunk of a WAV file, and where its content starts and ends."""
    while position < len(data) and (chunk := _CHUNK_HEADER.match(data, position)):
        position = chunk.end() + int.from_bytes(chunk[2], "little")
        yield chunk[1], chunk.end(), position


def _declared_bytes(data: mmap.mmap, start: int) -> int | None:
    """The size of the file that starts here, header included, if it states one."""
    header = data[start : start + 1024]
    match header[:4]:
        case b"FORM" | b"RIFX":  # AIFF, and big-endian WAV
            overhead, size = 8, int.from_bytes(header[4:8])
        case b"RF64":
            overhead, size = 8, int.from_bytes(header[20:28], "little")
        case b"riff":  # Wave64
            overhead, size = 0, int.from_bytes(header[16:24], "little")
        case b".snd":
            overhead, size = int.from_bytes(header[4:8]), int.from_bytes(header[8:12])
        case b"caff":
            overhead, size = 8, 0
            while (chunk := data[start + 8 + size : start + 20 + size])[:4].isalpha() and chunk[:4] != b"caff":
                size += 12 + int.from_bytes(chunk[4:])
        case b"NIST" if b"embedded" not in header:  # which marks compressed samples
            fields = dict(re.findall(rb"(\w+) -\w+ (\d+)\n", header))
            overhead, size = int(header[8:15]) if header[8:15].strip().isdigit() else 0, 1
            for name in (b"sample_count", b"sample_n_bytes", b"channel_count"):
                size *= int(fields.get(name, 0))
        case _:
            return None
    return overhead + size if size else None


def _flac_starts(data: mmap.mmap) -> Iterator[int]:
    position = -1
    while (position := data.find(b"fLaC", position + 1)) >= 0:
        if data[position + 4 : position + _FLAC_INFO] in (b"\0\0\0\x22", b"\x80\0\0\x22"):  # a STREAMINFO block
            yield position


def _flac_part(file: io.BufferedReader, data: mmap.mmap, part: Part) -> Part:
    """The part, with its length marked as unknown if there are more samples than it declares."""
    place = part.start + _FLAC_INFO
    info = data[place : place + 18]
    block_samples, largest_frame_bytes = int.from_bytes(info[2:4]) or 1, int.from_bytes(info[7:10])
    if not (declared := int.from_bytes(info[13:]) % 2**36):
        return part
    # Seeking is slow. A look at the last bytes usually shows that the last frame declared is the last there.
    tail, last = data[max(part.end - largest_frame_bytes, part.start) : part.end], (declared - 1) // block_samples
    if _has_flac_frame(tail, last) and not _has_flac_frame(tail, last + 1):
        return part
    zeros = dict.fromkeys(range(place + 14, place + 18), 0)
    unbounded = part._replace(corrections={place + 13: info[13] & 0xF0, **zeros})
    with soundfile.SoundFile(PartFile(file, unbounded)) as sound:
        try:
            sound.seek(declared)
        except soundfile.SoundFileError:
            return part
    return unbounded


def _has_flac_frame(data: bytes, number: int) -> bool:
    coded = chr(min(number, sys.maxunicode)).encode(errors="surrogatepass")  # FLAC codes it as UTF-8 would
    return any(after_sync[2:].startswith(coded) for after_sync in data.split(b"\xff\xf8")[1:])


def _ogg_starts(data: mmap.mmap) -> Iterator[int]:
    """Where each link of a chained Ogg file starts."""
    position, was_first = 0, False
    while (start := data.find(b"OggS\0", position)) >= 0:
        body = start + _OGG_HEADER_BYTES + int.from_bytes(data[start + 26 : start + 27])
        end = body + sum(data[start + _OGG_HEADER_BYTES : body])
        if end > len(data):
            raise LengthError("is cut short: its last page is incomplete")
        is_first = bool(data[start + 5] & _OGG_FIRST_PAGE)
        if start > position and not is_first:
            raise LengthError(f"is damaged: it has no page at byte {position:,}")
        if is_first and not was_first:
            yield start
        position, was_first = end, is_first
