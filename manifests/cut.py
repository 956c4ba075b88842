"""The one record that every corpus format is read into."""

import hashlib
import unicodedata

import msgspec

from zipcore.audio import AudioInfo
from zipcore.errors import UserError


class Cut(msgspec.Struct, array_like=True, gc=False):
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


def hash_text(text: str) -> int:
    """A 64-bit hash that is the same in every process and on every machine."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest(), "little")


def clean_text(text: str | None) -> str | None:
    """A transcript on one line with single spaces, or None if it is blank."""
    return (unicodedata.normalize("NFC", " ".join(text.split())) or None) if text else None


def file_stem(path: str) -> str:
    """The name without its extension, of a path written on any system."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] or name


def where(path: object, line: int) -> str:
    return f"{path}, line {line}" if line else str(path)


def command_refusal(place: str, command: str) -> UserError:
    return UserError(
        f"{place}: the audio is the output of a shell command ({command[:80]}), and manifests may not run code.",
        "If you trust this corpus, run `python -m manifests.prepare` on it with --allow-commands, "
        "which runs each command once and stores its audio.",
    )
