"""Read and measure every source into the spool, setting aside the cuts whose audio cannot be used."""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from pathlib import Path
from typing import IO

from manifests.output import SKIPPED_FILE
from manifests.preparing.measure import Measurer
from manifests.preparing.spool import Spool
from manifests.readers.folders import read_source
from manifests.readers.options import ReadOptions, Source
from zipssl.data.cut import Cut, where
from zipssl.errors import AudioError, UserError
from zipssl.limits import LONGEST_TRANSCRIBED_S
from zipssl.messages import progress

_BATCH_CUTS = 2048
_TOO_LONG = "transcribed, so kept whole, but long enough for training to drop it (give start and end times)"

_Item = tuple[Source, Cut]


class Gatherer:
    def __init__(
        self, spool: Spool, measurer: Measurer, options: ReadOptions, skipped: IO[str], num_workers: int
    ) -> None:
        self.counts: Counter[Source] = Counter()
        self.num_skipped = 0
        self._spool, self._measurer, self._options, self._skipped = spool, measurer, options, skipped
        self._num_workers = num_workers
        self._source_numbers: dict[tuple[Path, Path], int] = {}

    def gather(self, path: Path, is_dev: bool, max_bad_fraction: float) -> None:
        """Add all that `path` holds."""
        num_read, num_bad, first_fault = 0, 0, None
        items = iter(progress(read_source(path, self._options), f"Reading {path.name}"))
        with ThreadPoolExecutor(self._num_workers) as pool:
            while batch := list(islice(items, _BATCH_CUTS)):
                for source, group in groupby(zip(batch, self._measure(batch, pool), strict=True), lambda x: x[0][0]):
                    cuts: list[Cut] = []
                    for (_, cut), outcome in group:
                        if isinstance(outcome, AudioError):
                            fault = self._skip(source, cut, outcome)
                            first_fault, num_bad = first_fault or fault, num_bad + 1
                            continue
                        cuts += outcome
                        if cut.text and (cut.duration_s or 0) > LONGEST_TRANSCRIBED_S:
                            self._options.notes.add(_TOO_LONG, cut.id)
                    self._spool.add(cuts, self._number(path, source), is_dev or source.is_dev)
                    self.counts[source] += len(cuts)
                num_read += len(batch)
                if num_bad == num_read >= _BATCH_CUTS and max_bad_fraction < 1:
                    break  # Evidently the audio is elsewhere; a large corpus would take hours to say so.
        if num_read == 0:
            raise UserError(f"{path} holds no audio and no cuts.", "Give a folder of audio, a manifest or a table.")
        if first_fault and (num_bad == num_read or num_bad > max_bad_fraction * num_read):
            advice = f"To go on without the {num_bad:,} unusable cuts of {num_read:,}, pass --max-bad-fraction 1."
            if num_bad == num_read:
                advice = f"None of the {num_read:,} cuts read is usable." if num_read > 1 else ""
            raise UserError(first_fault.cause, f"{first_fault.remedy} {advice}".strip())

    def _skip(self, source: Source, cut: Cut, error: AudioError) -> UserError:
        cause = (f"{where(source.path, cut.line)}: " if cut.line else "") + error.cause
        self.num_skipped += 1
        self._skipped.write(f"{cut.id}\t{cause}\n")
        self._options.notes.add(f"skipped for its audio, and listed in {SKIPPED_FILE}", cause.rstrip("."))
        return UserError(cause, error.remedy)

    def _number(self, argument: Path, source: Source) -> int:
        key = (argument, source.path)
        if key not in self._source_numbers:
            self._source_numbers[key] = len(self._spool.source_paths)
            self._spool.source_paths.append(source.path)
        return self._source_numbers[key]

    def _measure(self, batch: list[_Item], pool: ThreadPoolExecutor) -> Iterator[list[Cut] | AudioError]:
        recordings = [list(cuts) for _, cuts in groupby((cut for _, cut in batch), lambda cut: cut.audio)]
        for outcomes in pool.map(self._measure_all, recordings):
            yield from outcomes

    def _measure_all(self, cuts: Iterable[Cut]) -> list[list[Cut] | AudioError]:
        outcomes: list[list[Cut] | AudioError] = []
        for cut in cuts:
            try:
                outcomes.append(self._measurer.measure(cut))
            except AudioError as error:
                outcomes.append(error)
        return outcomes
