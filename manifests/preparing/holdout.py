"""Choose a seeded dev set, whatever the order of the cuts, in memory that does not grow with the corpus."""

from collections.abc import Callable

import numpy as np

from manifests.preparing.spool import DEV, TRAIN, Spool
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.sorting import mix

MIN_SPEAKERS = 8
MAX_DEV_S = 2 * 3600
_CANDIDATES = 20_000  # Only the groups with the lowest keys are weighed. These fill MAX_DEV_S even with single words.
_MAX_SHARE = 0.5  # of the corpus, for the dev set

Keys = Callable[[np.ndarray], np.ndarray]  # rows -> a seeded hash of the group that each belongs to


def hold_out(spool: Spool, fraction: float, seed: int) -> str | None:
    """Mark whole speakers as dev, or else whole recordings, or else single cuts. Returns which, or None for one cut."""
    units: dict[str, Keys] = {
        "speaker": lambda rows: mix(seed, rows["speaker"]),
        "recording": lambda rows: mix(seed, rows["recording"]),
        "cut": lambda rows: mix(seed, rows["recording"], rows["id"], rows["start"], rows["speaker"]),
    }
    for unit, keys in units.items():
        chosen = _choose(spool, keys, fraction, unit)
        if not chosen:
            continue
        for rows in spool.rows(TRAIN):
            spool.splits[rows["number"][np.isin(keys(rows), np.array(chosen, np.uint64))]] = DEV
        if unit != "speaker" or not _shares_recordings(spool):
            return unit
        spool.splits[spool.splits == DEV] = TRAIN  # These speakers share recordings with others: try the next unit.
    return None


def _shares_recordings(spool: Spool) -> bool:
    dev_files = np.unique(np.concatenate([rows["file"] for rows in spool.rows(DEV)]))
    return any(np.isin(rows["file"], dev_files).any() for rows in spool.rows(TRAIN))


def _choose(spool: Spool, keys: Keys, fraction: float, unit: str) -> list[int]:
    """The keys of the dev groups; none if groups of this unit are too few or too large."""
    groups, sizes, totals, num_transcripts = _survey(spool, keys)
    if len(groups) < (MIN_SPEAKERS if unit == "speaker" else 2):
        return []
    # Transcripts are usually few, so twice the share of them is needed to measure an error rate.
    wanted = np.minimum(totals * [fraction, 2 * fraction], MAX_DEV_S * SAMPLE_RATE)
    limits = np.minimum([2 * wanted.max(), 2 * wanted[1]], _MAX_SHARE * totals)
    chosen: list[int] = []  # First transcribed groups (column 1 of the sizes), then others to fill up (column 0).
    taken = np.zeros(2)
    for column, members in ((1, sizes[:, 1] > 0), (0, sizes[:, 1] == 0)):
        if column == 1 and num_transcripts < 2:
            continue  # A lone transcript is left to train on.
        indices = np.flatnonzero(members)
        before = len(chosen)
        for index in indices:
            if taken[column] >= wanted[column]:
                break
            if (taken + sizes[index] <= limits).all():
                chosen.append(int(groups[index]))
                taken += sizes[index]
        if len(chosen) == before == 0 and len(indices):
            # Every group is over the limit. The smallest will do if it leaves most to train on, or is a single cut.
            index = indices[np.argmin(sizes[indices, column])]
            if unit == "speaker" or (unit == "recording" and (sizes[index] > _MAX_SHARE * totals).any()):
                return []
            chosen.append(int(groups[index]))
            taken += sizes[index]
    return chosen


def _survey(spool: Spool, keys: Keys) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The candidate keys, the (all, transcribed) samples of each and of the corpus, and the number of transcripts."""
    lowest = lowest_transcribed = np.zeros(0, np.uint64)
    totals, num_transcripts = np.zeros(2), 0
    for rows in spool.rows(TRAIN):
        row_keys, has_text = keys(rows), rows["text"] != 0
        lowest, lowest_transcribed = _lowest(lowest, row_keys), _lowest(lowest_transcribed, row_keys[has_text])
        totals += [rows["samples"].sum(), rows["samples"][has_text].sum()]
        num_transcripts += int(has_text.sum())
    groups = np.union1d(lowest, lowest_transcribed)
    sizes = np.zeros((len(groups), 2))
    for rows in spool.rows(TRAIN):
        row_keys = keys(rows)
        places = np.searchsorted(groups, row_keys).clip(max=len(groups) - 1)
        samples = rows["samples"] * (groups[places] == row_keys)
        sizes[:, 0] += np.bincount(places, samples, len(groups))
        sizes[:, 1] += np.bincount(places, samples * (rows["text"] != 0), len(groups))
    return groups, sizes, totals, num_transcripts


def _lowest(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return np.union1d(known, keys[keys < known[-1]] if len(known) == _CANDIDATES else keys)[:_CANDIDATES]
