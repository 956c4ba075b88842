"""Transcripts that lie among the audio: a file beside each clip, or a list such as LibriSpeech's `*.trans.txt`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from manifests.readers.context import ReadContext
from manifests.readers.keyed import keyed_lines
from zipssl.data.cut import clean_text, file_stem, has_audio_suffix
from zipssl.data.locate import in_any_case

LIST_NAME = re.compile(r".*\.trans\.txt|(text|trans|transcripts?|transcriptions?)(\.txt)?", re.IGNORECASE)


def text_beside(audio: str, context: ReadContext, other_folders: Sequence[Path] = ()) -> str | None:
    folder, name = os.path.split(audio)
    for sidecar in [*(file_stem(name) + suffix for suffix in (".normalized.txt", ".txt", ".lab")), name + ".txt"]:
        for each in (folder, *other_folders):
            if path := in_any_case(str(each), sidecar):
                return clean_text(" ".join(line for _, line in context.file(Path(path)).lines()))
    return None


def read_transcript_list(path: Path, context: ReadContext) -> dict[str, str]:
    """Transcripts by the case-folded stem of their audio file."""
    file, texts = context.file(path), dict[str, str]()
    for key, text, line in keyed_lines(file):
        if texts.setdefault((file_stem(key) if has_audio_suffix(key) else key).casefold(), text) != text:
            raise file.error(line, f"{key} already has another transcript.", "Keep one of the two.")
    return texts
