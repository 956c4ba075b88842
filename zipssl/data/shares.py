"""The portions of a mix, each a corpus or one language of it, and their shares of the audio that is drawn."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from zipssl.data.corpus import Corpus
from zipssl.data.languages import rows_by_language
from zipssl.data.mix_settings import MixSettings
from zipssl.data.utterances import RowIndices, total_duration_s
from zipssl.errors import UserError

_SHARE_DIGITS = 6  # rounding hides the last bits of `pow`, which differ between machines


@dataclass(frozen=True)
class Portion:
    name: str
    corpus_name: str
    group: str  # what is balanced: the corpus's name, or the language
    corpus: Corpus
    rows: RowIndices

    @property
    def hours(self) -> float:
        return total_duration_s(self.corpus, self.rows) / 3600


Shared = Sequence[tuple[Portion, float]]  # each with its share


def divide(corpora: Mapping[str, tuple[Corpus, RowIndices]], settings: MixSettings) -> list[Portion]:
    """In order of name. Cuts without a language count as one that has their corpus's name."""
    portions = []
    for name, (corpus, rows) in corpora.items():
        languages = rows_by_language(corpus, rows) if settings.mix_by == "language" else {"": rows}
        for language, own_rows in languages.items():
            own_name = f"{name}/{language}" if language else name
            group = language or (name.lower() if settings.mix_by == "language" else name)
            portions.append(Portion(own_name, name, group, corpus, own_rows))
    return sorted((portion for portion in portions if len(portion.rows)), key=lambda portion: portion.name)


def with_shares(portions: Sequence[Portion], settings: MixSettings) -> Shared:
    """The portions that are drawn from. Within a group, shares follow the hours."""
    hours = [portion.hours for portion in portions]
    group_hours: Counter[str] = Counter()
    for portion, own_hours in zip(portions, hours, strict=True):
        group_hours.update({portion.group: own_hours})
    exponent = 1 / (settings.mix_temperature or 1)
    weights = _given_weights(group_hours, settings) or {name: total**exponent for name, total in group_hours.items()}
    shares = (
        weights[portion.group] / sum(weights.values()) * own_hours / group_hours[portion.group]
        for portion, own_hours in zip(portions, hours, strict=True)
    )
    return [(each, float(f"{share:.{_SHARE_DIGITS}g}")) for each, share in zip(portions, shares, strict=True) if share]


def fingerprint_of(shared: Shared) -> str:
    """Names the cuts and their shares. For one whole corpus it is that corpus's own."""
    first = shared[0][0]
    if len(shared) == 1 and first.name == first.corpus_name:
        return first.corpus.fingerprint
    return ", ".join(f"{100 * share:g}% {each.name} {each.corpus.fingerprint[:12]}" for each, share in shared)


def _given_weights(groups: Mapping[str, object], settings: MixSettings) -> dict[str, float]:
    weights, kind = settings.weights, settings.mix_by
    if kind == "language":
        weights = {name.lower(): weight for name, weight in weights.items()}
    if unknown := [name for name, weight in weights.items() if weight and name not in groups]:
        raise UserError(
            f"--corpus-weight names {', '.join(unknown)}, but no such {kind} has cuts to train on",
            f"Give weights to {', '.join(groups)}",
        )
    if weights and (missing := [name for name in groups if name not in weights]):
        raise UserError(
            f"--corpus-weight gives no weight to {', '.join(missing)}",
            f"Give one to every {kind}; 0 leaves it out of training",
        )
    if weights and not any(weights.values()):
        raise UserError("every --corpus-weight is 0", "Give at least one above 0")
    return weights
