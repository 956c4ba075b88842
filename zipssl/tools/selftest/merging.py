"""One outcome from those of all ranks. Some faults show only when ranks are compared."""

from collections import Counter
from collections.abc import Callable, Sequence

from zipssl.tools.selftest.outcome import Failed, Figures, Outcome


def merge(outcomes: Sequence[Outcome], merge_figures: Callable[[list[Figures]], Figures]) -> Outcome:
    if any(outcome.status == "failed" for outcome in outcomes):
        causes = [outcome.cause if outcome.status == "failed" else "" for outcome in outcomes]
        return Outcome("failed", _by_rank(causes))
    passed = [outcome.figures for outcome in outcomes if outcome.status == "passed"]
    if len(passed) < len(outcomes):
        return Outcome("skipped", _by_rank([outcome.cause for outcome in outcomes]))
    try:
        return Outcome("passed", figures=merge_figures(passed))
    except Failed as failure:
        return Outcome("failed", str(failure))


def first(ranks: list[Figures]) -> Figures:
    return ranks[0]


def largest(ranks: list[Figures]) -> Figures:
    return {name: max(figures[name] for figures in ranks if name in figures) for name in ranks[0]}


def same_versions(ranks: list[Figures]) -> Figures:
    for name in dict.fromkeys(name for figures in ranks for name in figures):
        found = [str(figures.get(name, "none")) for figures in ranks]
        if len(set(found)) > 1:
            raise Failed(f"the ranks have different versions of {name} ({_by_rank(found)})")
    return ranks[0]


def distinct_devices(ranks: list[Figures]) -> Figures:
    if len({figures["type"] for figures in ranks}) > 1:
        raise Failed(f"some ranks found no GPU ({_by_rank([figures['type'] for figures in ranks])})")
    users: dict[str, int] = {}
    for rank, figures in enumerate(ranks):
        if "uuid" in figures and users.setdefault(figures["uuid"], rank) != rank:
            raise Failed(f"ranks {users[figures['uuid']]} and {rank} are on the same GPU, {figures['uuid']}")
    counts = Counter(figures["name"] for figures in ranks)
    return {
        "device": ranks[0]["type"],
        "hosts": len({figures["host"] for figures in ranks}),
        "devices": ", ".join(f"{count} x {name}" for name, count in counts.items()),
        "ranks": ranks,
    }


def precisions(ranks: list[Figures]) -> Figures:
    return largest(ranks) | {"precision": " and ".join(sorted({figures["precision"] for figures in ranks}))}


def speeds(ranks: list[Figures]) -> Figures:
    """Every update waits for the slowest rank's loader."""
    loader = len(ranks) * min(figures["loader_audio_s_per_s"] for figures in ranks)
    limit = "loader" if loader < ranks[0]["model_audio_s_per_s"] else "model"
    return ranks[0] | {"loader_audio_s_per_s": loader, "limited_by": limit}


def _by_rank(texts: Sequence[str]) -> str:
    """Each text once, with the ranks that gave it unless all did."""
    if len(set(texts)) == 1:
        return texts[0]
    givers = {text: [str(rank) for rank, each in enumerate(texts) if each == text] for text in texts if text}
    return "; ".join(f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: {text}" for text, ranks in givers.items())
