"""The result of a check, and merging those of all ranks. Some faults show only when ranks are compared."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, NotRequired, TypedDict, cast

from zipssl.files import Json

Figures = Mapping[str, Json]


class CheckFailed(Exception):
    """Its text is the cause."""


class CheckSkipped(Exception):
    """Its text says why the check cannot run here."""


class CheckOutcome(NamedTuple):
    status: Literal["passed", "failed", "skipped", "abandoned"]  # a rank abandons a check that failed on another
    cause: str = ""
    figures: Figures = {}  # noqa: RUF012 (never changed)


class CheckReport(TypedDict):
    name: str
    status: str
    seconds: float
    figures: NotRequired[Figures]  # if it passed
    cause: NotRequired[str]  # otherwise


class SelftestReport(TypedDict):
    ok: bool
    world_size: int
    checks: list[CheckReport]


def merge_outcomes(ranks: Sequence[CheckOutcome], merge_figures: Callable[[list[Figures]], Figures]) -> CheckOutcome:
    if any(each.status == "failed" for each in ranks):
        return CheckOutcome("failed", _by_rank([each.cause if each.status == "failed" else "" for each in ranks]))
    if any(each.status != "passed" for each in ranks):
        return CheckOutcome("skipped", _by_rank([each.cause for each in ranks]))
    try:
        return CheckOutcome("passed", figures=merge_figures([each.figures for each in ranks]))
    except CheckFailed as failure:
        return CheckOutcome("failed", str(failure))


def largest(ranks: list[Figures]) -> Figures:
    return {name: max(cast(float, figures[name]) for figures in ranks if name in figures) for name in ranks[0]}


def same_versions(ranks: list[Figures]) -> Figures:
    for name in dict.fromkeys(name for figures in ranks for name in figures):
        if len(set(found := _texts(ranks, name))) > 1:
            raise CheckFailed(f"the ranks have different versions of {name} ({_by_rank(found)})")
    return ranks[0]


def distinct_devices(ranks: list[Figures]) -> Figures:
    types, uuids = _texts(ranks, "type"), _texts(ranks, "uuid")
    if len(set(types)) > 1:
        raise CheckFailed(f"some ranks found no GPU ({_by_rank(types)})")
    for rank, uuid in enumerate(uuids):
        if types[0] == "cuda" and uuids.index(uuid) != rank:
            raise CheckFailed(f"ranks {uuids.index(uuid)} and {rank} are on the same GPU, {uuid}")
    devices = ", ".join(f"{count} x {name}" for name, count in Counter(_texts(ranks, "name")).items())
    return {"device": types[0], "hosts": len(set(_texts(ranks, "host"))), "devices": devices, "ranks": ranks}


def all_precisions(ranks: list[Figures]) -> Figures:
    return {**largest(ranks), "precision": " and ".join(sorted(set(_texts(ranks, "precision"))))}


def slowest_loader(ranks: list[Figures]) -> Figures:
    """Every update waits for the slowest rank's loader."""
    loader = len(ranks) * min(cast(float, figures["loader_audio_s_per_s"]) for figures in ranks)
    limit = "loader" if loader < cast(float, ranks[0]["model_audio_s_per_s"]) else "model"
    return {**ranks[0], "loader_audio_s_per_s": loader, "limited_by": limit}


def _texts(ranks: list[Figures], name: str) -> list[str]:
    return [str(figures.get(name, "none")) for figures in ranks]


def _by_rank(texts: Sequence[str]) -> str:
    """Each text once, with the ranks that gave it unless all did."""
    if len(set(texts)) == 1:
        return texts[0]
    givers = {text: [str(rank) for rank, each in enumerate(texts) if each == text] for text in texts if text}
    return "; ".join(f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: {text}" for text, ranks in givers.items())
