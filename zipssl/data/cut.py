"""The one record that every corpus format is read into."""

import hashlib
import unicodedata

import msgspec

from zipssl.audio.io import AudioInfo
from zipssl.errors import UserError
from zipssl.storage.address import as_member, without_place
from zipssl.urls import without_secrets

AUDIO_SUFFIXES = (
    *(".flac", ".wav", ".wave", ".w64", ".rf64", ".sph", ".nist", ".aiff", ".aif", ".aifc", ".au", ".caf", ".wv"),
    *(".ape", ".opus", ".ogg", ".oga", ".m4a", ".m4b", ".aac", ".mp3", ".mp2", ".wma", ".ac3", ".amr", ".spx"),
    *(".webm", ".mka", ".mp4", ".mkv", ".mov", ".avi", ".flv", ".wmv", ".3gp"),
)


class Cut(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A stretch of one audio file. Readers fill in what their format says; measuring fills in the rest."""

    id: str
    audio: str  # A path, or any other address of `zipssl.storage`.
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
    language: str | None = None
    model_labelled: str | None = None  # The model that wrote `text`. Such a text is never a reference.
    speaker_group: str | None = None  # Stands for the audio's folder, which counts as the speaker if there is none.
    entry: str | None = None  # The cut in lhotse's JSON, with every field. The index keeps it only to render it.
    is_rendered: bool = False  # lhotse makes the audio from `entry`, and `audio` is only the first file that it needs.
    # The rest serves only `manifests.prepare`.
    split: str | None = None  # As the corpus names it.
    text_source: str | None = None  # Where the transcript stands, or would. None: a text file may still give one.
    original: str | None = None  # The file or command of which `audio` is a stored copy.
    inputs: tuple[str, ...] = ()  # The audio files that its command names, or that it is rendered from.
    checksum: tuple[int, int] | None = None  # Of an archive's member that was measured when it was listed.
    recording_id: str | None = None  # Of the recording that a member was cut from.

    def files(self) -> list[str]:
        """The audio files of the corpus that the cut comes from."""
        return list(self.inputs) if self.inputs or self.is_rendered else [self.original or self.audio]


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
    return without_place(path).replace("\\", "/").rpartition("/")[0]


def speaker_group_of(cut: Cut) -> str:
    """The folder that counts as the speaker of a cut without one. Where an archive lies is no part of it."""
    return cut.speaker_group or folder_of(member.name if (member := as_member(cut.audio)) else cut.audio)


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
        shown = without_secrets(command)[:80].strip()
        super().__init__(
            f"{place}: the audio is the output of a shell command ({shown}), and no manifest runs code.",
            "If you trust this corpus, `python -m manifests.prepare --allow-commands` runs each and stores its audio.",
        )
