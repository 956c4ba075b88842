"""Choose a seeded dev set, whatever the order of the cuts, in memory that does not grow with the corpus."""

from collections.abc import Callable, Iterator

import numpy as np

from manifests.preparing.spool import DEV, TRAIN, Spool
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.sorting import mix

MIN_SPEAKERS = 8
MAX_DEV_S = 2 * 3600
_CANDIDATES = 20_000  # Groups that are looked at: enough to fill MAX_DEV_S with single words.
_MAX_SHARE = 0.5

Keys = Callable[[np.ndarray], np.ndarray]


def hold_out(spool: Spool, fates: np.ndarray, fraction: float, seed: int) -> str | None:
    """Mark whole speakers as dev, or else whole recordings, or else single cuts. Returns which, or None for one cut."""
    units: dict[str, Keys] = {
        "speaker": lambda rows: mix(seed, rows["speaker"]),
        "recording": lambda rows: mix(seed, rows["recording"]),
        "cut": lambda rows: mix(seed, rows["recording"], rows["id"], rows["start"], rows["speaker"]),
    }
    for unit, keys in units.items():
        chosen = _choose(lambda: spool.rows(fates, TRAIN), keys, fraction, unit)
        if not chosen:
            continue
        dev = np.concatenate(
            [rows[np.isin(keys(rows), np.array(chosen, np.uint64))] for rows in spool.rows(fates, TRAIN)]
        )
        fates[dev["number"]] = DEV
        if unit != "speaker" or not shares_recordings(spool, fates):
            return unit
        fates[dev["number"]] = TRAIN  # The speakers talk with others, whose cuts would carry their voices into train.
    return None


def shares_recordings(spool: Spool, fates: np.ndarray) -> bool:
    dev_files = np.unique(np.concatenate([rows["file"] for rows in spool.rows(fates, DEV)]))
    return any(np.isin(rows["file"], dev_files).any() for rows in spool.rows(fates, TRAIN))


def _choose(blocks: Callable[[], Iterator[np.ndarray]], keys: Keys, fraction: float, unit: str) -> list[int]:
    """The keys of the dev groups; none if groups of this unit are too few or too large."""
    groups, sizes, totals, num_transcripts = _survey(blocks, keys)
    if len(groups) < (MIN_SPEAKERS if unit == "speaker" else 2):
        return []
    # Transcripts are usually few, so twice the share of them is needed to measure an error rate.
    wanted = np.minimum(totals * [fraction, 2 * fraction], MAX_DEV_S * SAMPLE_RATE)
    limits = np.minimum([2 * wanted.max(), 2 * wanted[1]], _MAX_SHARE * totals)
    chosen: list[int] = []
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


def _survey(blocks: Callable[[], Iterator[np.ndarray]], keys: Keys) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The lowest keys; samples in all and transcribed, of each and of the corpus; and the number of transcripts."""
    lowest = lowest_transcribed = np.zeros(0, np.uint64)
    totals, num_transcripts = np.zeros(2), 0
    for rows in blocks():
        row_keys, has_text = keys(rows), rows["text"] != 0
        lowest, lowest_transcribed = _lowest(lowest, row_keys), _lowest(lowest_transcribed, row_keys[has_text])
        totals += [rows["samples"].sum(), rows["samples"][has_text].sum()]
        num_transcripts += int(has_text.sum())
    groups = np.union1d(lowest, lowest_transcribed)
    sizes = np.zeros((len(groups), 2))
    for rows in blocks():
        row_keys = keys(rows)
        places = np.searchsorted(groups, row_keys).clip(max=len(groups) - 1)
        samples = rows["samples"] * (groups[places] == row_keys)
        sizes[:, 0] += np.bincount(places, samples, len(groups))
        sizes[:, 1] += np.bincount(places, samples * (rows["text"] != 0), len(groups))
    return groups, sizes, totals, num_transcripts


def _lowest(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return np.union1d(known, keys[keys < known[-1]] if len(known) == _CANDIDATES else keys)[:_CANDIDATES]
