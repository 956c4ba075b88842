"""Text normalisation for any script, and the units that text is scored in."""

import functools
import html
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from zipssl.messages import format_count, format_examples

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

_MORE_LOOKALIKES = str.maketrans("\u2018\u201b\u2032`\u2212", "''''-")
_WIDE_BRACKETS = str.maketrans("＜＞［］｛｝", "<>[]{}")
_ENTITY = re.compile(r"&(?:[a-zA-Z]+|#\d+|#[xX][0-9a-fA-F]+);")
# As in <s>, <font color="red">, [door slams], {NOISE}, Sphinx's ++BREATH++ and Kaldi's !SIL; not a < b or <<quotes>>.
_TAG = re.compile(
    r"(?<!<)<(?![\s\d=-])[^<>]*[^<>\s]>|<\w+ />|\[[^\[\]]*\]|\{[^{}]*\}|\+\+[^\s+]+\+\+|(?<!\S)!(?:SIL|sil)(?!\S)"
)
_STYLE_TAG = re.compile(r"</?(?:[biu]|em|strong|font|span)(?:\s.*)?>|\{\\.*", re.IGNORECASE)  # may stand inside a word
_NAMED_MARKS = {"<COMMA>": ",", "<PERIOD>": ".", "<QUESTIONMARK>": "?", "<EXCLAMATIONPOINT>": "!"}
_SPACE_BEFORE_NAMED_MARK = re.compile(f" (?={'|'.join(_NAMED_MARKS)})")
# A minus sign or a decimal point that starts a number.
_NUMBER_START = re.compile(rf"(?<![^\s(\"'“«:=~$€£{_UNSPACED}])(?:[-\u2013][$€£]?\.?|(?<![{_UNSPACED}])\.)(?=\d)")

_TURKIC_LANGUAGES = ("tr", "tur", "az", "aze", "azj", "crh", "gag", "tt", "tat")
_TURKIC_CASES = {"lower": str.maketrans("Iİ", "ıi"), "upper": str.maketrans("ıi", "Iİ")}
_GREEK_LANGUAGES = ("el", "ell", "gre")
_GREEK_ACCENT = re.compile("(?<=[Α-Ω\u0308])\u0301")


@dataclass(frozen=True)
class Normalisation:
    """Turns a transcript into the form that is trained on and scored. Accents and vowel signs are kept."""

    case: Literal["lower", "upper", "keep"] = "lower"
    keep_punctuation: bool = False
    language: str | None = None  # a code such as "tr" or "tr-TR", for its rules of case
    keep_markup: bool = False
    version: int = 2  # Saved with a model. Version 1 keeps markup, drops minus signs, and knows fewer apostrophes.

    def __call__(self, text: str) -> str:
        if self.version > 1:
            text = (text if self.keep_markup else _without_markup(text)).translate(_MORE_LOOKALIKES)
        text = "".join(character for character in text.translate(_LOOKALIKES) if not _is_invisible(character))
        text = unicodedata.normalize("NFC", self._cased(unicodedata.normalize("NFKC", text)))
        for parts, whole in _RECOMPOSED.items():
            text = text.replace(parts, whole)
        if not self.keep_punctuation:
            text = self._without_punctuation(text)
        return " ".join(text.split())

    def describe_markup(self, texts: Iterable[str]) -> str | None:
        """Which tags this rule takes out of the texts, if any."""
        if self.keep_markup or self.version == 1:
            return None
        tags = Counter(tag for text in texts for tag in _TAG.findall(_unescaped(text)))
        examples = format_examples([f"{' '.join(tag.split())[:40]} x{count}" for tag, count in tags.most_common()])
        return f"left out {format_count(tags.total(), 'tag')} of markup or noise: {examples}" if tags else None

    def _cased(self, text: str) -> str:
        if self.case == "keep":
            return text
        language = re.split("[-_]", self.language or "")[0].lower()
        if language in _TURKIC_LANGUAGES:
            text = text.translate(_TURKIC_CASES[self.case])
        if self.case == "lower":
            return text.lower().replace("i\u0307", "i")  # İ lowers to i and a second dot.
        if language in _GREEK_LANGUAGES:  # whose capitals take no accent
            return _GREEK_ACCENT.sub("", unicodedata.normalize("NFD", text.upper()))
        return text.upper()

    def _without_punctuation(self, text: str) -> str:
        starts = _NUMBER_START.finditer(text) if self.version > 1 else ()
        signs = {at: text[at].replace("\u2013", "-") for found in starts for at in range(*found.span())}
        characters = enumerate(text)
        return "".join(signs.get(at) or _replacement(text, at) if _is_punctuation(c) else c for at, c in characters)


def is_unspaced(character: str) -> bool:
    return _UNSPACED_CHARACTER.fullmatch(character) is not None


def is_separating_mark(character: str) -> bool:
    """Punctuation that is no part of the word beside it, as an apostrophe or a hyphen may be."""
    return _is_punctuation(character) and character not in _WORD_JOINERS


def mixed_units(text: str) -> list[str]:
    """Each Chinese or Japanese character alone, and everything else word by word."""
    return _MIXED_UNIT.findall(text)


def _unescaped(text: str) -> str:
    """With HTML's entities, and the wide brackets of Chinese and Japanese, as plain characters."""
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text).translate(_WIDE_BRACKETS)


def _without_markup(text: str) -> str:
    def replacement(tag: re.Match[str]) -> str:
        sides = tag.string[tag.start() - 1 : tag.start()], tag.string[tag.end() : tag.end() + 1]
        is_gap = not (_STYLE_TAG.fullmatch(tag[0]) or any(map(is_unspaced, sides)))
        return _NAMED_MARKS.get(tag[0], "") + " " * is_gap

    return _TAG.sub(replacement, _SPACE_BEFORE_NAMED_MARK.sub("", _unescaped(text)))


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
