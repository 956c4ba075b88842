"""The label step. Every process claims whichever shard is unfinished, so any number of them can share the work."""

import fcntl
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kmeans.cepstra import Frames
from kmeans.codebook import Codebook
from kmeans.extractor import Extractor, map_frames, why_unusable
from kmeans.workers import gather
from zipssl.data.corpus import Corpus
from zipssl.data.labels.header import LabelHeader
from zipssl.messages import progress, say

_CLAIMS_NAME = ".claims"


def label_split(layout: LabelHeader, corpus: Corpus, codebook: Codebook, extractor: Extractor, num_workers: int) -> int:
    """Return once every shard is finished, here or elsewhere, with the number that were labelled here."""
    pending = [shard for shard in range(layout.num_shards) if not _is_finished(layout, corpus, shard)]
    if not pending:
        return 0
    say(f"Labelling {layout.folder.name}: {len(pending)} of {layout.num_shards} shard(s) to do")
    assign: Callable[[Frames], NDArray[np.intp]] = codebook.assign
    if extractor.search_on_device and codebook.projection is None:
        extractor, assign = replace(extractor, compute=extractor.search_on_device(codebook.centres)), _as_labels

    def work(_: int) -> Iterator[int]:
        for shard in _claims(layout, pending):
            if not _is_finished(layout, corpus, shard):
                layout.write_shard(shard, corpus, map_frames(extractor, corpus, layout.rows(shard), assign))
                yield shard

    done = gather(work, min(num_workers, len(pending)))
    return sum(1 for _ in progress(done, f"Labelling {layout.folder.name}", len(pending)))


def _as_labels(nearest: Frames) -> NDArray[np.intp]:
    return nearest.astype(np.intp)


def _is_finished(layout: LabelHeader, corpus: Corpus, shard: int) -> bool:
    """A shard that skipped a cut is done again once that cut's audio is mended."""
    footer = layout.finished_footer(shard)
    return footer is not None and all(why_unusable(corpus, row) for row in layout.unlabelled_rows(footer))


def _claims(layout: LabelHeader, shards: Sequence[int]) -> Iterator[int]:
    """Each shard in turn, locked meanwhile: first the free ones, then those that others held, as they let go or die."""
    first = random.SystemRandom().randrange(len(shards))  # so that processes seldom meet
    held = []
    with open(layout.folder / _CLAIMS_NAME, "a") as file:
        for shard in [*shards[first:], *shards[:first]]:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, shard)
            except (BlockingIOError, PermissionError):
                held.append(shard)
                continue
            yield shard
            fcntl.lockf(file, fcntl.LOCK_UN, 1, shard)
        for shard in held:
            fcntl.lockf(file, fcntl.LOCK_EX, 1, shard)
            yield shard
            fcntl.lockf(file, fcntl.LOCK_UN, 1, shard)
