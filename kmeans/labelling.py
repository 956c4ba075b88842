"""The label step. Each process locks a shard before labelling it, so any number of them can share the work."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kmeans.codebook import Codebook
from kmeans.features import FeatureExtractor, Frames, map_frames, why_unusable
from kmeans.workers import parallel_map
from zipssl.data.claims import claim
from zipssl.data.corpus import Corpus
from zipssl.data.labels.header import LabelHeader
from zipssl.messages import format_count, progress, say


def label_split(
    header: LabelHeader, corpus: Corpus, codebook: Codebook, extractor: FeatureExtractor, num_workers: int
) -> int:
    """Wait until every shard is finished, by any process. Return how many this command labelled."""
    pending = [shard for shard in range(header.num_shards) if not _is_finished(header, corpus, shard)]
    if not pending:
        return 0
    title = f"Labelling {header.folder.name}"
    say(f"{title}: {len(pending):,} of {format_count(header.num_shards, 'shard')} to do")
    assign: Callable[[Frames], np.ndarray] = codebook.assign
    if extractor.label_on_gpu and codebook.projection is None:
        extractor = replace(extractor, compute=extractor.label_on_gpu(codebook.centres))
        assign = partial(np.asarray, dtype=np.intp)

    def label_shard(shard: int, wait: bool) -> bool | None:
        """Whether the shard still needed labelling, or None if another process has locked it."""
        with claim(header.folder, shard, wait) as is_held:
            if not is_held:
                return None
            if _is_finished(header, corpus, shard):
                return False
            header.write_shard(shard, corpus, map_frames(extractor, corpus, header.rows(shard), assign))
            return True

    random.SystemRandom().shuffle(pending)  # so that copies of the command seldom want the same shard
    outcomes = dict(progress(parallel_map(partial(label_shard, wait=False), pending, num_workers), title, len(pending)))
    # Wait for the shards that were locked, in case their owners die.
    locked = [pending[index] for index, outcome in outcomes.items() if outcome is None]
    taken_over = dict(parallel_map(partial(label_shard, wait=True), locked, num_workers))
    return [*outcomes.values(), *taken_over.values()].count(True)


def _is_finished(header: LabelHeader, corpus: Corpus, shard: int) -> bool:
    """A shard that skipped a cut counts as unfinished once that cut's audio can be read."""
    footer = header.finished_footer(shard)
    return footer is not None and all(why_unusable(corpus, row) for row in header.unlabelled_rows(footer))
