"""The utterances that a stage trains on: a corpus's cuts, with short clips of one speaker joined."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus
from zipssl.data.epoch_order import IntArray
from zipssl.errors import UserError
from zipssl.files import atomic_write, file_lock
from zipssl.messages import format_count, format_duration
from zipssl.rng import keyed_rng, keyed_seed

SHORT_S = 2.0
_JOINED_S = 3.0
_REGROUPED_UP_TO = 200_000  # clips; more are grouped once, on disk, as a new grouping would stall every epoch

RowIndices = range | IntArray  # ascending, and so sorted by length


@dataclass(frozen=True)
class _Groups:
    """Group g is rows[starts[g] : starts[g] + sizes[g]]. Groups are sorted by length."""

    rows: NDArray[np.integer]
    starts: NDArray[np.integer]
    sizes: NDArray[np.integer]


class Utterances:
    """An epoch's items: first the groups of short clips, then every other cut alone."""

    def __init__(
        self,
        corpus: Corpus,
        rows: RowIndices,
        seed: int,
        join: bool,
        break_prob: float = 0.0,
        mix_speakers: bool = False,
    ) -> None:
        """`break_prob` ends a group early, so that the model also meets clips alone and in pairs.

        With `mix_speakers`, every other epoch joins clips of any speakers, as a conversation does.
        """
        self.corpus, self.rows = corpus, rows
        self._seed, self._break_prob, self._mix_speakers = seed, break_prob, mix_speakers
        first_long = first_row_from(corpus, SHORT_S * SAMPLE_RATE) if join else 0
        below = len(range(rows.start, min(rows.stop, first_long))) if isinstance(rows, range) else None
        self.num_short = int(np.searchsorted(rows, first_long)) if below is None else below
        self._groups = lru_cache(4)(self._group)
        if self.num_short > _REGROUPED_UP_TO:
            stored = self._stored_groups()
            self._groups = lru_cache(1)(lambda _: stored)

    def count(self, epoch: int) -> int:
        return len(self._groups(epoch).starts) + len(self.rows) - self.num_short

    def rows_of(self, epoch: int, item: int) -> list[int]:
        return [int(row) for row in self.members(epoch, np.array([item]))[0]]

    def members(self, epoch: int, items: IntArray) -> tuple[IntArray, IntArray]:
        """The rows of these items, one after another, and the index in `items` that each belongs to."""
        groups = self._groups(epoch)
        is_group = items < len(groups.starts)
        sizes = np.ones(len(items), dtype=np.int64)
        sizes[is_group] = groups.sizes[items[is_group]]
        owners = np.repeat(np.arange(len(items)), sizes)
        within = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]
        joined, rows = is_group[owners], np.empty(len(owners), dtype=np.int64)
        rows[joined] = groups.rows[groups.starts[items[owners[joined]]] + within[joined]]
        rows[~joined] = _take(self.rows, items[~is_group] - len(groups.starts) + self.num_short)
        return rows, owners

    def _group(self, epoch: int) -> _Groups:
        rng = keyed_rng(self._seed, "join", epoch)
        rows = _take(self.rows, rng.permutation(self.num_short))
        if not len(rows):
            return _Groups(rows, rows, rows)
        speakers = self.corpus.speakers[rows] * (not (self._mix_speakers and epoch % 2))
        by_speaker = np.argsort(speakers, kind="stable")
        rows, speakers = rows[by_speaker], speakers[by_speaker]
        samples = self.corpus.num_samples[rows].astype(np.int64)
        is_first = np.concatenate([[True], speakers[1:] != speakers[:-1]])
        firsts, speaker = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        # Each speaker's audio is cut into equal parts, so that no very short group is left over.
        totals, ends = np.add.reduceat(samples, firsts), np.cumsum(samples)
        part_samples = totals / np.maximum(1, np.round(totals / (_JOINED_S * SAMPLE_RATE)))
        part = (ends - samples / 2 - (ends - samples)[firsts][speaker]) // part_samples[speaker]
        starts = np.flatnonzero(is_first | (np.diff(part, prepend=0) != 0) | (rng.random(len(rows)) < self._break_prob))
        order = np.argsort(np.add.reduceat(samples, starts), kind="stable")
        return _Groups(rows, starts[order], np.diff(starts, append=len(rows))[order])

    def _stored_groups(self) -> _Groups:
        short = self.rows[: self.num_short]
        key = keyed_seed(
            self._seed, str(self._break_prob), str(short) if isinstance(short, range) else short.tobytes().hex()
        )
        paths = {
            name: self.corpus.index_dir / f"groups-1-{key:016x}-{name}.npy" for name in ("rows", "starts", "sizes")
        }
        with file_lock(self.corpus.index_dir / "groups.lock"):
            if not all(path.exists() for path in paths.values()):
                groups = self._group(0)
                for name, path in paths.items():
                    with atomic_write(path) as file:
                        np.save(file, getattr(groups, name).astype(np.int32))
        return _Groups(**{name: np.asarray(np.load(path, mmap_mode="r")) for name, path in paths.items()})


def first_row_from(corpus: Corpus, num_samples: float) -> int:
    # In the column's own type, or numpy would convert the whole column to search it.
    kind = corpus.num_samples.dtype
    return int(np.searchsorted(corpus.num_samples, kind.type(np.ceil(min(num_samples, np.iinfo(kind).max)))))


def total_duration_s(corpus: Corpus, rows: RowIndices | slice = slice(None)) -> float:
    chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
    return int(corpus.num_samples[chosen].sum(dtype=np.int64)) / SAMPLE_RATE


def describe_rows(corpus: Corpus, rows: RowIndices) -> str:
    return f"{format_count(len(rows), 'cut')} ({format_duration(total_duration_s(corpus, rows))})"


def rows_within(
    corpus: Corpus, rows: RowIndices, limits_s: tuple[float, float], split: str, notes: list[str]
) -> RowIndices:
    """The rows whose duration is within these limits. `notes` gets what is dropped."""
    low_s, high_s = limits_s
    edges = [first_row_from(corpus, low_s * SAMPLE_RATE), first_row_from(corpus, high_s * SAMPLE_RATE + 0.5)]
    low, high = (edge - rows.start for edge in edges) if isinstance(rows, range) else np.searchsorted(rows, edges)
    reasons = {
        f"under {low_s:g} s (--min-utterance-duration)": rows[:low],
        f"over {high_s:g} s (--max-utterance-duration)": rows[max(low, high) :],
    }
    dropped = [f"{describe_rows(corpus, part)} {why}" for why, part in reasons.items() if len(part)]
    if split == "train" and not len(rows[low:high]):
        raise UserError(f"no train cut is left after dropping {' and '.join(dropped)}", "Widen those limits")
    notes += [f"{split}: dropped {text}" for text in dropped]
    return rows[low:high]


def _take(rows: RowIndices, indices: IntArray) -> IntArray:
    return rows.start + indices if isinstance(rows, range) else rows[indices]
