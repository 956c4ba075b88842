"""The one record that every corpus format is read into."""

import hashlib
import unicodedata

import msgspec

from zipssl.audio.io import AudioInfo
from zipssl.errors import UserError

AUDIO_SUFFIXES = (
    *(".flac", ".wav", ".wave", ".w64", ".rf64", ".sph", ".nist", ".aiff", ".aif", ".aifc", ".au", ".caf", ".wv"),
    *(".ape", ".opus", ".ogg", ".oga", ".m4a", ".m4b", ".aac", ".mp3", ".mp2", ".wma", ".ac3", ".amr", ".spx"),
    *(".webm", ".mka", ".mp4", ".mkv", ".mov", ".avi", ".flv", ".wmv", ".3gp"),
)


class Cut(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A stretch of one audio file. Readers fill in what their format says; measuring fills in the rest."""

    id: str
    audio: str
    start_s: float = 0.0
    duration_s: float | None = None  # None: up to the end of the file.
    channel: int | None = None  # None: the mean of all channels.
    text: str | None = None
    speaker: str | None = None
    info: AudioInfo | None = None
    labels: str | None = None  # Cluster numbers, separated by spaces.
    line: int = 0  # In the file that describes the cut; 0 if none does.
    id_is_given: bool = True  # False: made from the file name, so it may be changed to keep ids apart.
    is_command: bool = False  # `audio` is a shell command that prints the audio.
    # The next five serve only `manifests.prepare`.
    split: str | None = None  # As the corpus names it.
    text_source: str | None = None  # Where the transcript stands, or would. None: a text file may still give one.
    mix: tuple[tuple[str, int], ...] = ()  # (file, channel) pairs whose mean is the audio.
    original: str | None = None  # The file or command of which `audio` is a stored copy.
    command_inputs: tuple[str, ...] = ()  # The audio files that its command names.
    language: str | None = None
    model_labelled: str | None = None  # The model that wrote `text`. Such a text is never a reference.

    def files(self) -> list[str]:
        """The audio files of the corpus that the cut comes from."""
        return [*self.command_inputs, *(file for file, _ in self.mix)] or [self.original or self.audio]


def hash_text(text: str) -> int:
    """A 64-bit hash that is the same in every process and on every machine."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest(), "little")


def clean_text(text: str | None) -> str | None:
    """A transcript on one line with single spaces, or None if it is blank."""
    return (unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split())) or None) if text else None


def file_stem(path: str) -> str:
    """The name without its extension, of a path written on any system."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] or name


def has_audio_suffix(path: str) -> bool:
    return path[-6:].lower().endswith(AUDIO_SUFFIXES)


def folder_of(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[0]


def unnamed_cut(audio: str, start_s: float = 0.0, duration_s: float | None = None, channel: int | None = None) -> Cut:
    """A cut that its source gives no id. It is named after its file, and after its place in the file if it has one."""
    name = file_stem(audio) if has_audio_suffix(audio) else audio.replace("\\", "/").rpartition("/")[2]
    name += "" if channel is None else f"-ch{channel}"
    if start_s:
        name += f"-{round(start_s * 1000):08d}"
    return Cut(name, audio, start_s, duration_s, channel, id_is_given=False)


def where(path: object, line: int) -> str:
    return f"{path}, line {line}" if line else str(path)


class CommandRefused(UserError):
    """A manifest asks for a shell command to be run."""

    def __init__(self, place: str, command: str) -> None:
        super().__init__(
            f"{place}: the audio is the output of a shell command ({command[:80].strip()}), and no manifest runs code.",
            "If you trust this corpus, `python -m manifests.prepare --allow-commands` runs each and stores its audio.",
        )
