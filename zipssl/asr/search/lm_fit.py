"""Refuse a language model that does not know the text. The search would drop or merge the words that it lacks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from zipssl.asr.search.fusion import Fusion
from zipssl.errors import UserError
from zipssl.messages import format_examples, warn

_MAX_UNKNOWN_SHARE, _USUAL_UNKNOWN_SHARE = 0.25, 0.05
_MAX_DELETED_SHARE = 0.25
_FEWEST_UNITS_TO_JUDGE = 8
_REMEDY = "Give a model built from text of the same language and kind, or leave out --lm."


@dataclass
class LmFit:
    path: Path
    fusion: Fusion
    _unknown: Counter[str] = field(default_factory=Counter)
    _num_heard: int = 0
    _num_kept: int = 0

    def check_references(self, texts: Iterable[str], source: Path) -> None:
        unknown, total = self.fusion.unknown_units(texts)
        share = unknown.total() / max(total, 1)
        text = f"{self.path} does not know {share:.0%} of the text of {source}: {_commonest(unknown)}."
        if share > _MAX_UNKNOWN_SHARE:
            raise UserError(text, _REMEDY)
        if share > _USUAL_UNKNOWN_SHARE:
            warn(text)

    def check_hypotheses(self, without_lm: Iterable[str], with_lm: Iterable[str]) -> None:
        """For audio without references, over all calls so far.

        A weak recogniser's misspellings are unknown too, but a model that fits replaces them, and deletes few.
        """
        unknown, num_heard = self.fusion.unknown_units(without_lm)
        self._unknown.update(unknown)
        self._num_heard += num_heard
        self._num_kept += sum(len(self.fusion.units(text)) for text in with_lm)
        if self._num_heard < _FEWEST_UNITS_TO_JUDGE:
            return
        deleted_share = 1 - self._num_kept / self._num_heard
        if deleted_share > _MAX_DELETED_SHARE and self._unknown.total() > _MAX_UNKNOWN_SHARE * self._num_heard:
            unknown_words = _commonest(self._unknown)
            cause = f"{self.path} deletes {deleted_share:.0%} of what is heard. It does not know {unknown_words}."
            raise UserError(cause, _REMEDY)


def _commonest(units: Counter[str]) -> str:
    return format_examples([unit for unit, _ in units.most_common()], repr)
