"""A text file that holds the transcript of one clip."""

import os
import re
from contextlib import suppress
from pathlib import Path

from manifests.mirror import unmirrored
from manifests.readers.context import ReadContext
from zipssl.audio.io import probe_audio
from zipssl.data.cut import Cut, clean_text, file_stem
from zipssl.data.locate import in_any_case
from zipssl.errors import AudioError

SIDECAR_SUFFIXES = (".normalized.txt", ".txt", ".lab")
_TIMED_LINE = re.compile(r"\s*(\d+(?:\.\d+)?)\s+(\d+(?:\.\d+)?)\s+(\S.*)")
_SUBTITLE_TIMES = re.compile(r"\AWEBVTT.*|(^\d+\n)?^\[?\d[\d:.,]+ *--> *\d[\d:.,]+\]?", re.MULTILINE)


def add_text_beside(cut: Cut, context: ReadContext) -> None:
    folder, name = os.path.split(cut.audio)
    for sidecar in [*(file_stem(name) + suffix for suffix in SIDECAR_SUFFIXES), name + ".txt"]:
        if path := in_any_case(folder, sidecar):
            cut.text, cut.text_source = spoken_words(read_sidecar(Path(path), context), cut.audio), path
            return


def read_sidecar(path: Path, context: ReadContext) -> str:
    return "\n".join(line for _, line in context.read(path).lines())


def spoken_words(text: str, audio: str) -> str | None:
    """Only the words: no subtitle times, no start and end before each line as in TIMIT, and no id before the text."""
    first, *rest = text.split(None, 1) or [""]
    if rest and first == file_stem(audio) and re.search(r"\d", first) and not first.isdigit():
        text = rest[0]
    matches = [_TIMED_LINE.fullmatch(line) for line in text.split("\n")]
    timed = [match for match in matches if match and float(match[1]) <= float(match[2])]
    if len(timed) == len(matches) and _are_times(timed[0][1], timed[-1][2], audio):
        text = " ".join(match[3] for match in timed)
    return clean_text(_SUBTITLE_TIMES.sub("", text))


def _are_times(start: str, end: str, audio: str) -> bool:
    """Numbers may also be spoken. Times are told apart by starting at 0, or by ending near the end of the audio."""
    if float(start) == 0 and ("." in end or float(end) >= 1000):
        return True
    with suppress(AudioError):
        info = probe_audio(unmirrored(audio))
        rates = [1] if "." in start + end else [1000, info.sample_rate, 10**7]  # HTK counts in 100 ns.
        return any(info.duration_s / 2 <= float(end) / rate <= info.duration_s + 0.5 for rate in rates)
    return False
