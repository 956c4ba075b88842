"""The utterances that a stage trains on: a corpus's cuts, with short clips of one speaker joined."""

import hashlib
from functools import lru_cache

import numpy as np

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus
from zipssl.data.epoch_order import IntArray
from zipssl.data.grouping import Groups, RowIndices, group_in_memory, group_on_disk, take
from zipssl.errors import UserError
from zipssl.files import atomic_write, file_lock
from zipssl.messages import format_count, format_duration
from zipssl.rng import keyed_rng, keyed_seed

SHORT_S = 2.0
_REGROUPED_UP_TO = 200_000  # clips; more are grouped once, on disk, as a new grouping would stall every epoch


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
        self._seed, self._join, self._break_prob, self._mix_speakers = seed, join, break_prob, mix_speakers
        first_long = first_row_from(corpus, SHORT_S * SAMPLE_RATE) if join else 0
        below = len(range(rows.start, min(rows.stop, first_long))) if isinstance(rows, range) else None
        self.num_short = int(np.searchsorted(rows, first_long)) if below is None else below
        self._groups = lru_cache(4)(self._group)
        if self.num_short > _REGROUPED_UP_TO:
            stored = self._stored_groups()
            self._groups = lru_cache(1)(lambda _: stored)

    def with_rows(self, rows: RowIndices) -> "Utterances":
        return Utterances(self.corpus, rows, self._seed, self._join, self._break_prob, self._mix_speakers)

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
        rows[~joined] = take(self.rows, items[~is_group] - len(groups.starts) + self.num_short)
        return rows, owners

    def _group(self, epoch: int) -> Groups:
        rng, by_speaker = keyed_rng(self._seed, "join", epoch), not (self._mix_speakers and epoch % 2)
        return group_in_memory(self.corpus, self.rows[: self.num_short], rng, self._break_prob, by_speaker)

    def _stored_groups(self) -> Groups:
        short, folder = self.rows[: self.num_short], self.corpus.index_dir
        clips = str(short) if isinstance(short, range) else hashlib.sha256(short.data).hexdigest()
        key = keyed_seed(self._seed, str(self._break_prob), clips)
        paths = {name: folder / f"groups-1-{key:016x}-{name}.npy" for name in ("rows", "starts", "sizes")}
        with file_lock(folder / "groups.lock"):
            if not all(path.exists() for path in paths.values()):
                groups = group_on_disk(self.corpus, short, keyed_rng(self._seed, "join", 0), self._break_prob, folder)
                for name, path in paths.items():
                    with atomic_write(path) as file:
                        np.save(file, getattr(groups, name))
        return Groups(**{name: np.asarray(np.load(path, mmap_mode="r")) for name, path in paths.items()})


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
