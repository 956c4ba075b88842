"""Text normalisation for any script, and the units that text is scored in."""

import functools
import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

WORD_START = "▁"

# Han and kana, which are written without spaces. Hangul has spaces.
_UNSPACED = "\u3005-\u3007\u3041-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_MIXED_UNIT = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")

_SPOKEN_PUNCTUATION = "%&#@"
_WORD_JOINERS = "'-·\u05f3\u05f4"  # With the Catalan dot and the Hebrew geresh and gershayim.
_NUMBER_JOINERS = ".,:/"
_SPELLING_FORMATS = "\u200c\u200d"  # The zero-width (non-)joiner is spelling in Persian and Indic scripts.
_LOOKALIKES = str.maketrans({"\u2019": "'", "\u00b4": "'", "\u2010": "-", "\u2011": "-", WORD_START: " "})
# NFKC takes apart the Thai and Lao vowel AM, which nobody types in two parts.
_RECOMPOSED = {"\u0e4d\u0e32": "\u0e33", "\u0ecd\u0eb2": "\u0eb3"}


@dataclass(frozen=True)
class Normalisation:
    """Turns a transcript into the form that is trained on and scored. Accents and vowel signs are kept."""

    case: Literal["lower", "upper", "keep"] = "lower"
    keep_punctuation: bool = False

    def __call__(self, text: str) -> str:
        text = "".join(character for character in text.translate(_LOOKALIKES) if not _is_invisible(character))
        text = unicodedata.normalize("NFKC", text)
        if self.case == "lower":
            text = text.lower().replace("i\u0307", "i")  # Turkish İ lowers to i and a second dot.
        elif self.case == "upper":
            text = text.upper()
        text = unicodedata.normalize("NFC", text)
        for parts, whole in _RECOMPOSED.items():
            text = text.replace(parts, whole)
        if not self.keep_punctuation:
            text = "".join(_replacement(text, at) if _is_punctuation(each) else each for at, each in enumerate(text))
        return " ".join(text.split())


def is_unspaced(character: str) -> bool:
    return _UNSPACED_CHARACTER.fullmatch(character) is not None


def mixed_units(text: str) -> list[str]:
    """Each Chinese or Japanese character alone, and everything else word by word."""
    return _MIXED_UNIT.findall(text)


@functools.cache
def _is_invisible(character: str) -> bool:
    is_control = unicodedata.category(character) in ("Cc", "Cf", "Cs")
    return is_control and not character.isspace() and character not in _SPELLING_FORMATS


@functools.cache
def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character)[0] == "P" and character not in _SPOKEN_PUNCTUATION


def _replacement(text: str, index: int) -> str:
    """A punctuation mark stays inside a word or number, and otherwise separates words."""
    mark, before, after = text[index], text[index - 1 : index], text[index + 1 : index + 2]
    if is_unspaced(before) or is_unspaced(after):
        return ""
    inside_word = all(side and unicodedata.category(side)[0] in "LMN" for side in (before, after))
    inside_number = before.isdigit() and after.isdigit()
    return mark if (mark in _WORD_JOINERS and inside_word) or (mark in _NUMBER_JOINERS and inside_number) else " "
