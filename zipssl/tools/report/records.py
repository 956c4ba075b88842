"""The fields of each stored file that the page shows. msgspec checks their types, and ignores all others."""

from msgspec import Struct

MetricsLine = dict[str, float | None]  # null stands for NaN


class PlanRecord(Struct):
    updates: int = 0
    parameters: int = 0
    batch_duration: float = 0.0
    optimizer: str = ""
    world_size: int = 1
    device: str = ""
    warnings: list[str] = []


class ConfigRecord(Struct):
    stage: str
    settings: dict[str, object] = {}
    plan: PlanRecord | None = None


class EventRecord(Struct):
    kind: str
    update: int
    hours: float
    text: str
    to_hours: float = 0.0
    abandoned: list[MetricsLine] = []


class AlignmentRecord(Struct):
    id: str
    errors: int
    words: int
    alignment: list[tuple[str, str]]  # reference and hypothesis, either of which may be empty


class WerRecord(Struct):
    interval: tuple[float, float]
    substitutions: int
    deletions: int
    insertions: int
    reference_length: int


class DecodeRecord(Struct):
    wer: float
    cer: float
    wer_details: WerRecord
    utterances: int
    checkpoint: str
    head: str
    decoding_method: str
    commonest_errors: dict[str, int]
    worst: list[AlignmentRecord]


class LabelsRecord(Struct):
    counts: list[int]
    entropy_bits: float
    commonest_share: float
    clusters_used: int
    rate_hz: int
    features: str | None = None
    teacher: str | None = None
    layer: int | None = None
    pnmi: float | None = None
