"""The parts of each stored file that the page shows. Decoding into these checks the file, and ignores the rest."""

from typing import Any, Literal

from msgspec import Struct

Line = dict[str, float | None]  # of metrics.jsonl, where null stands for NaN


class Plan(Struct):
    updates: int = 0
    parameters: int = 0
    batch_duration: float = 0.0
    optimizer: str = ""
    world_size: int = 1
    device: str = ""
    warnings: list[str] = []


class Config(Struct):
    stage: Literal["pretrain", "finetune"]
    settings: dict[str, Any] = {}
    plan: Plan | None = None


class Event(Struct):
    kind: str
    update: int
    hours: float
    text: str
    to_hours: float = 0.0
    abandoned: list[Line] = []


class Utterance(Struct):
    id: str
    errors: int
    words: int
    alignment: list[tuple[str, str]]  # said and heard, either of which may be empty


class ErrorCounts(Struct):
    interval: tuple[float, float]
    substitutions: int
    deletions: int
    insertions: int
    reference_length: int


class Decoding(Struct):
    wer: float
    cer: float
    wer_details: ErrorCounts
    utterances: int
    checkpoint: str
    head: str
    decoding_method: str
    commonest_errors: dict[str, int]
    worst: list[Utterance]


class Labels(Struct):
    counts: list[int]
    entropy_bits: float
    commonest_share: float
    clusters_used: int
    rate_hz: int
    features: str | None = None
    teacher: str | None = None
    layer: int | None = None
    pnmi: float | None = None
