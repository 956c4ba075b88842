"""A file's samples at its own rate and channels: all of them, or an error."""

import io
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import soundfile

from zipssl.audio.containers import LengthError, find_parts
from zipssl.audio.ffmpeg import decode_to_wav
from zipssl.audio.part import Part, PartFile
from zipssl.errors import AudioError, MissingAudioError
from zipssl.storage.address import is_local_file, without_place
from zipssl.storage.content import copy_content, open_content
from zipssl.storage.tar import find_in_tar

SampleType = Literal["float32", "int16"]

# Decoders and manifests disagree about a file's length by up to a few codec frames. More than this is damage.
LENGTH_TOLERANCE_S = 0.06
REPLACE = "Replace the file, or prepare the corpus again without it."
_REWRITE = "Copy it again, or, if all its speech is there, write it anew with ffmpeg or `sox --ignore-length`."
_BLOCK_SAMPLES = 1 << 18
_MP3_FRAME_SAMPLES = 1152
# An MP3 frame borrows bits from earlier ones, so decoding has to start before the first sample wanted.
_MP3_RUN_UP_SAMPLES = 16 * _MP3_FRAME_SAMPLES
_UNKNOWN_NUM_SAMPLES = 1 << 62
_UNCHECKED = [Part(0, 0)]


class Sound(soundfile.SoundFile):
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, which restarts lossy decoders and leaves a click.
        return False


@dataclass(frozen=True)
class Decoder:
    path: Path | str  # for messages
    sound: Sound  # of the first part
    parts: list[Part]
    file: Path | str = ""  # on a local disk, if there are several parts

    def count_samples(self) -> int:
        sound = self.sound
        if not is_plain(self.parts) or sound.subtype.startswith("MPEG") or sound.frames >= _UNKNOWN_NUM_SAMPLES:
            return sum(map(len, self.blocks()))
        if sound.format == "FLAC" and sound.frames:  # only its last frame shows that it is all there
            try:
                sound.seek(sound.frames - 1)
            except soundfile.SoundFileError:
                raise cut_short(self.path, None, sound.frames / sound.samplerate) from None
        return sound.frames

    def blocks(self, start: int = 0, count: int | None = None, dtype: SampleType = "float32") -> Iterator[np.ndarray]:
        """Blocks of shape (samples, channels), from sample `start`: `count` samples at most, or all to the end."""
        if is_plain(self.parts):
            return self._blocks_of_part(self.sound, self.parts[0], start, count, dtype)
        return self._blocks_of_all_parts(start, count, dtype)

    def _blocks_of_part(
        self, sound: Sound, part: Part, start: int, count: int | None, dtype: SampleType
    ) -> Iterator[np.ndarray]:
        length, rate = part.num_samples or sound.frames, sound.samplerate
        self._check_start(start, length)
        if start:
            run_up = min(start, _MP3_RUN_UP_SAMPLES) if sound.format == "MP3" else 0
            sound.seek(start - run_up)
            sound.read(run_up, dtype="float32")
        left = length - start if count is None else count
        while left > 0 and len(block := sound.read(min(left, _BLOCK_SAMPLES), dtype=dtype, always_2d=True)):
            left -= len(block)
            yield block
        is_length_known = count is None and length < _UNKNOWN_NUM_SAMPLES
        if is_length_known and left > max(LENGTH_TOLERANCE_S * rate, _MP3_FRAME_SAMPLES):
            raise cut_short(self.path, (length - left) / rate, length / rate)

    def _blocks_of_all_parts(self, start: int, count: int | None, dtype: SampleType) -> Iterator[np.ndarray]:
        """There is no seeking here. `prepare` copies such files, so that training seldom meets them."""
        position, end = 0, _UNKNOWN_NUM_SAMPLES if count is None else start + count
        with open(self.file, "rb") as file:
            for part in self.parts:
                with Sound(PartFile(file, part)) as sound:
                    if (sound.samplerate, sound.channels) != (self.sound.samplerate, self.sound.channels):
                        raise AudioError(
                            f"{self.path} joins recordings that differ in their rate or number of channels.",
                            "Give them as separate files, or convert the file to WAV with ffmpeg.",
                        )
                    if sound.format != "MP3" and sound.subtype.startswith("MPEG"):  # whose length is an estimate
                        raise AudioError(f"{self.path} joins WAV files that hold MP3.", "Give them as separate files.")
                    for block in self._blocks_of_part(sound, part, 0, None, dtype):
                        if position + len(block) > start >= 0:
                            yield block[max(start - position, 0) : end - position]
                        if (position := position + len(block)) >= end:
                            return
        self._check_start(start, position)

    def _check_start(self, start: int, length: int) -> None:
        if not 0 <= start <= length:
            length_s, start_s = length / self.sound.samplerate, start / self.sound.samplerate
            raise AudioError(f"{self.path} lasts {length_s:.2f} s, so nothing is at {start_s:.2f} s.", REPLACE)


@contextmanager
def open_decoder(path: Path | str, needed_s: float | None = None, content: bytes | None = None) -> Iterator[Decoder]:
    """If the header covers the first `needed_s`, the rest of the file is not examined, which keeps training quick.

    `path` is any address of `zipssl.storage`. `content` is its bytes, if the caller has them.
    """
    address = str(path)
    if is_local_file(address) and not os.path.isfile(path):
        if (member := find_in_tar(address)) is None:
            raise MissingAudioError.of(path)
        address = str(member)
    name = without_place(address)
    with ExitStack() as stack:
        try:
            if is_local_file(address):
                yield _open_file(path, path, needed_s, stack)
                return
            if needed_s is not None:
                with open_content(address) as stored:
                    if (sound := open_sound(_for_this_thread(stored, stack))) is not None:
                        with sound:
                            if _header_covers(sound, needed_s):
                                yield Decoder(name, sound, _UNCHECKED)
                                return
                    content = stored.getvalue() if isinstance(stored, io.BytesIO) else None
            # The checks of a whole file map it into memory, and ffmpeg needs to seek in it.
            copy = stack.enter_context(tempfile.NamedTemporaryFile(suffix=os.path.splitext(name)[1][:8]))
            copy_content(address, copy) if content is None else copy.write(content)
            copy.flush()
            yield _open_file(copy.name, name, needed_s, stack)
        except soundfile.SoundFileError as error:
            raise AudioError(f"{name} is damaged ({_reason(error)}).", REPLACE) from error


def _for_this_thread(stored: io.IOBase, stack: ExitStack) -> io.IOBase | str:
    """libsndfile reads a Python file by a hundred calls, and among threads each would have to wait for the GIL."""
    is_alone = threading.current_thread() is threading.main_thread()
    if is_alone or not isinstance(stored, io.BytesIO) or not hasattr(os, "memfd_create"):
        return stored
    file = stack.enter_context(open(os.memfd_create("zipssl-audio"), "wb"))  # noqa: SIM115
    file.write(stored.getvalue())
    file.flush()
    return f"/proc/self/fd/{file.fileno()}"


def _open_file(file: Path | str, name: Path | str, needed_s: float | None, stack: ExitStack) -> Decoder:
    try:
        if (sound := open_sound(file)) is not None:
            stack.enter_context(sound)
        parts = _UNCHECKED if _header_covers(sound, needed_s) else checked_parts(file, sound)
        if not is_plain(parts):
            sound = stack.enter_context(Sound(PartFile(stack.enter_context(open(file, "rb")), parts[0])))  # noqa: SIM115
        elif sound is None:
            decoded = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "decoded.wav"
            decode_to_wav(Path(file), decoded)
            sound = stack.enter_context(Sound(decoded))
    except AudioError as error:
        raise AudioError(error.cause.replace(str(file), str(name)), error.remedy) from error
    return Decoder(name, sound, parts, file)


def _header_covers(sound: Sound | None, needed_s: float | None) -> bool:
    # libsndfile takes the length of these two formats from the file's size.
    if sound is None or needed_s is None or sound.format in ("NIST", "W64"):
        return False
    return needed_s * sound.samplerate < sound.frames + 1


def _reason(error: soundfile.SoundFileError) -> str:
    return str(getattr(error, "error_string", error)).rstrip(".")


def open_sound(path: Path | str | io.IOBase) -> Sound | None:
    """None if libsndfile cannot open it."""
    try:
        return Sound(path if isinstance(path, io.IOBase) else os.fsencode(path))
    except (soundfile.SoundFileError, TypeError):  # TypeError: soundfile takes *.raw as headerless.
        return None


def checked_parts(path: Path | str, sound: Sound | None) -> list[Part]:
    try:
        with open(path, "rb") as file:
            return find_parts(file, sound)
    except LengthError as error:
        raise AudioError(f"{path} {error}.", _REWRITE) from None
    except soundfile.SoundFileError as error:
        raise AudioError(f"{path} is damaged: one of its parts has a broken header.", REPLACE) from error
    except OSError as error:
        raise AudioError(f"{path} cannot be read ({error.strerror}).", "Check its permissions.") from error


def is_plain(parts: list[Part]) -> bool:
    """Whether libsndfile reads all of the file as it is."""
    return len(parts) == 1 and not (parts[0].corrections or parts[0].padding_bytes)


def cut_short(path: Path | str, ends_s: float | None, needed_s: float) -> AudioError:
    ends = "it ends" if ends_s is None else f"it ends at {ends_s:.2f} s,"
    return AudioError(f"{path} is cut short: {ends} before {needed_s:.2f} s.", _REWRITE)
