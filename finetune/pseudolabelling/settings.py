"""The flags of `zipssl pseudolabel`."""

from dataclasses import dataclass, field
from pathlib import Path

from zipssl.asr.config import IcefallSettings
from zipssl.asr.search.settings import SearchSettings
from zipssl.config import REQUIRED, option
from zipssl.paths import MANIFEST_DIR

_FILTERS = "filters; a repeat with others transcribes nothing again"


@dataclass(frozen=True)
class FilterSettings:
    keep_share: float = option(0.9, "of the cuts that pass the rest, the most confident", _FILTERS, above=0, at_most=1)
    min_confidence: float = option(
        0.0, "the geometric mean probability of a character", _FILTERS, at_least=0, at_most=1
    )
    max_rate_ratio: float = option(
        2.5, "characters a second, as a factor above or below the teacher's median", _FILTERS, at_least=1
    )
    max_repetition: float = option(0.4, "the share of a text that repeats an earlier part", _FILTERS, at_least=0)


@dataclass(frozen=True)
class PseudolabelSettings:
    """Transcribe the untranscribed cuts with a model, for fine-tuning. Repeat to resume; copies share the work."""

    teacher: str = option(REQUIRED, "a recogniser's checkpoint, or a Hugging Face model such as openai/whisper-small")
    out: Path = option(REQUIRED, "the manifest dir to write")
    manifest_dir: Path = option(MANIFEST_DIR, "its train cuts that have no transcript are labelled")
    max_hours: float | None = option(None, "label only a random sample of this size", above=0)
    language: str | None = option(None, "for Whisper, a code such as tr (default: found once, for the whole corpus)")
    max_duration: float | None = option(None, "padded seconds in a batch (default: to suit the device)", above=0)
    filters: FilterSettings = field(default_factory=FilterSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    icefall: IcefallSettings = field(default_factory=IcefallSettings)
