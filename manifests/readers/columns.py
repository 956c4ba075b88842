"""The usual names of a table's columns or a JSON object's keys, and the ways to write a time."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import product

from zipssl.data.cut import has_audio_suffix
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError

# For each role its names, the preferred first, without case, spaces or punctuation.
_NAMES = {
    "path": "audiofilepath audiopath wavpath wavfilename audiofilename audiofile wavfile filepath path filename "
    "wav audio file soundfile clip recording mp3 flac",
    "text": "text transcript transcription sentence normalizedtext normalisedtext normalizedtranscription transcripts "
    "rawtranscription texttn rawtext wrd words txt tgttext utterance caption label "
    + " ".join(map("".join, product(["text", "txt", "transcript", "transcription"], ["filepath", "path", "file"]))),
    "speaker": "speaker speakerid clientid spkid spk speakername talker reader",
    "language": "language lang locale languageid langid",
    "id": "id uttid utteranceid cutid segmentid key utt audioid fileid",
    "start": "start starttime begin begintime offset onset from tmin",
    "end": "end endtime stop stoptime to tmax",
    "duration": "duration dur length",
    "channel": "channel channelselector",
    "split": "split splitname datasplit subset subsets set partition istest istrain",
}
TIME_ROLES = ("start", "end", "duration")
_UNITS_S = {"": 1.0, **dict.fromkeys(["s", "sec", "secs", "second", "seconds", "hhmmss", "mmss"], 1.0)}
_UNITS_S |= dict.fromkeys(["ms", "msec", "millis", "milliseconds"], 1e-3)
_UNITS_S |= dict.fromkeys(["min", "minutes"], 60.0)
_UNITS_S |= dict.fromkeys(["sample", "samples"], 1.0)  # Divided later, by the rate of the row's audio.
_ROLES = {  # name -> (role, rank among the role's names, seconds per unit)
    name + joint + unit: (role, rank, scale)
    for role, names in _NAMES.items()
    for rank, name in enumerate(names.split())
    for unit, scale in (_UNITS_S if role in TIME_ROLES else {"": 1.0}).items()
    for joint in (("", "in") if unit else ("",))
}
_EMPTY = frozenset(["", "-", "na", "n/a", "#n/a", "nan", "null", "none"])
_NUMBER = re.compile(r"\+?((?:\d+:){0,2})(\d[\d.,]*|[.,]\d+)(e[-+]?\d{1,2})?([a-z]*)")
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # Its mark may be a thousands separator.
_MAX_SECONDS = 1e9
WHOLE_NUMBER = r"\d{1,3}(?:[.,\s]\d{3})+|\d+(?:[.,]0+)?|\d[.,]\d+[eE]\+?\d\d?"  # As a spreadsheet may spell one.


def parse_column_flags(words: Sequence[str]) -> dict[str, str]:
    columns = {role.strip().lower(): name for role, _, name in (word.partition("=") for word in words)}
    for role, name in columns.items():
        if role not in _NAMES or not name:
            raise UserError(f"--columns cannot hold {role!r}.", f"Give ROLE=NAME, with roles from {', '.join(_NAMES)}.")
    return columns


@lru_cache(1024)
def normalise_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def find_roles(names: Sequence[str], given: Mapping[str, str]) -> dict[str, list[int]]:
    """For each role, the places of the names that may have it, the likeliest first."""
    named = {normalise_name(name): role for role, name in given.items()}
    found = []
    for place, name in enumerate(map(normalise_name, names)):
        if name in named:
            found.append((-1, place, named[name]))
        elif name in _ROLES:
            found.append((_ROLES[name][1], place, _ROLES[name][0]))
    roles: dict[str, list[int]] = {}
    for _, place, role in sorted(found):
        roles.setdefault(role, []).append(place)
    return roles


def is_audio_path(cell: str) -> bool:
    """One path: not a whole row, nor a pair of paths, as in a list of trials for speaker verification."""
    return has_audio_suffix(cell) and sum(map(has_audio_suffix, cell.split())) == 1 and not re.search("[\t;|]", cell)


def parse_count(value: str) -> int | None:
    if not re.fullmatch(WHOLE_NUMBER, value := value.strip()):
        return None
    return round(float(re.sub(r"[.,\s](?=\d{3}\b)", "", value).replace(",", ".")))


class TimeParser:
    """Reads the times of one file, which may have a decimal comma or be clock times, as seconds."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._decimal_marks: set[str] = set()
        self._ambiguous: dict[str, tuple[int, str]] = {}

    def seconds(self, value: str, name: str, line: int) -> float | None:
        text = re.sub(r"[\s'’]", "", unicodedata.normalize("NFKC", value).lower())
        if text in _EMPTY:
            return None
        match = _NUMBER.fullmatch(text)
        try:
            if match is None:
                raise ValueError(text)
            clock, digits, exponent, unit = match.groups("")
            seconds = float(self._with_point(digits, value, line, bool(clock)) + exponent)
            seconds += sum(int(part) * 60**power for power, part in enumerate(clock.split(":")[-2::-1], 1))
            seconds *= _UNITS_S[unit] if unit or clock else _ROLES.get(normalise_name(name), ("", 0, 1.0))[2]
            if seconds > _MAX_SECONDS:
                raise ValueError(text)
        except (ValueError, KeyError, OverflowError):
            remedy = "Give 0 or more seconds, as 83.5, 83,5 or 1:23.5."
            raise self._file.error(line, f"{name} is {value[:40]!r}, which is not a time.", remedy) from None
        return round(seconds, 8)

    def _with_point(self, digits: str, value: str, line: int, is_clock: bool) -> str:
        """`digits` with a decimal point. 1,234 is read as 1.234, but refused if other times have a decimal point."""
        mark = max(".,", key=digits.rfind)
        if mark not in digits:
            return digits
        other = ",."[mark == ","]
        if _GROUPED.fullmatch(digits) and not is_clock:
            self._ambiguous.setdefault(mark, (line, value))
        else:
            self._decimal_marks.add(mark)
        for unsure, sure in (",.", ".,"):
            if unsure in self._ambiguous and sure in self._decimal_marks:
                line, value = self._ambiguous[unsure]
                cause = f"{value!r} is ambiguous, as other times have {sure!r} for their decimal mark."
                raise self._file.error(line, cause, "Use one decimal mark, and no thousands separator.")
        return digits.replace(other, "").replace(mark, ".")
