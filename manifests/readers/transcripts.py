"""Transcripts that lie among the audio: a file beside each clip, or a list such as LibriSpeech's `*.trans.txt`."""

import os
import re
from pathlib import Path

from manifests.readers.keyed import keyed_lines
from manifests.readers.options import ReadOptions
from zipssl.data.cut import clean_text, file_stem, has_audio_suffix

SIDECAR_SUFFIXES = (".normalized.txt", ".txt", ".lab")
_LIST_NAME = re.compile(r"(.*\.trans\.txt|(text|trans|transcripts?|transcriptions?)(\.txt)?)", re.IGNORECASE)


def sidecar_names(audio_name: str) -> list[str]:
    return [*(file_stem(audio_name) + suffix for suffix in SIDECAR_SUFFIXES), audio_name + ".txt"]


def read_sidecar(path: Path, options: ReadOptions) -> str | None:
    return clean_text(" ".join(line for _, line in options.file(path).lines()))


def text_beside(audio: str, options: ReadOptions) -> str | None:
    folder, name = os.path.split(audio)
    found = next(filter(os.path.isfile, (os.path.join(folder, each) for each in sidecar_names(name))), None)
    return read_sidecar(Path(found), options) if found else None


def is_transcript_list(name: str) -> bool:
    return bool(_LIST_NAME.fullmatch(name))


def read_transcript_list(path: Path, options: ReadOptions) -> dict[str, str]:
    """Transcripts by the case-folded stem of their audio file."""
    file, texts = options.file(path), dict[str, str]()
    for key, text, line in keyed_lines(file):
        if texts.setdefault((file_stem(key) if has_audio_suffix(key) else key).casefold(), text) != text:
            raise file.error(line, f"{key} already has another transcript.", "Keep one of the two.")
    return texts
