"""Leave out the mixed, padded and perturbed copies of audio whose original is in the same source.

icefall's manifests hold each cut at three speeds, and our training perturbs the speed itself.
"""

import tempfile
from pathlib import Path

import msgspec
import numpy as np

from manifests.ledger import Item, Reason
from manifests.readers.context import Origin, ReadContext
from manifests.readers.folders import Proposals
from zipssl.audio.io import to_samples
from zipssl.data.cut import Cut, hash_text
from zipssl.data.lhotse_format import entry_of, plain_parts, typed
from zipssl.data.sorting import DiskTable, disk_array

_DECODER = msgspec.json.Decoder(tuple[int, Cut])
_NO_END = 2**62
_LEFT_OUT = "left out, as it is a mixed, padded or perturbed copy of another cut (--keep-copies 1 keeps it)"


def without_copies(proposals: Proposals, context: ReadContext) -> Proposals:
    """The augmented cuts wait on disk until all the others have been seen."""
    origins: dict[Origin, int] = {}
    with (
        DiskTable(context.scratch, "file", "time", "is_copy", "value") as spans,
        tempfile.TemporaryFile(dir=context.scratch) as waiting,
    ):
        count = 0
        for origin, cut in proposals:
            parts = plain_parts(cut)
            if cut.is_rendered and parts and typed(entry_of(cut)).is_augmented():
                middle_s = parts[0].start_s + (parts[0].duration_s or 0.0) / 2
                spans.append(_file_of(parts[0]), max(to_samples(middle_s), 0), True, count)
                waiting.write(msgspec.json.encode((origins.setdefault(origin, len(origins)), cut)) + b"\n")
                count += 1
                continue
            for part in parts:
                end = _NO_END if part.duration_s is None else to_samples(part.start_s + part.duration_s)
                spans.append(_file_of(part), to_samples(part.start_s), False, end)
            yield origin, cut
        if not count:
            return
        waiting.seek(0)
        listed = list(origins)
        for line, is_copy in zip(waiting, _find_copies(spans, count, context.scratch), strict=True):
            number, cut = _DECODER.decode(line)
            if not is_copy:
                yield listed[number], cut
                continue
            context.note(_LEFT_OUT, cut.id)
            for file in cut.files():
                context.ledger.record(Item.AUDIO, file, Reason.AUGMENTED)
            if cut.text:
                context.ledger.record(Item.TRANSCRIPT, cut.text_source or cut.id, Reason.AUGMENTED)


def _file_of(part: Cut) -> int:
    return hash_text(f"{part.channel} {part.audio}")


def _find_copies(spans: DiskTable, count: int, scratch: Path) -> np.ndarray:
    """For each augmented cut, whether an original covers the middle of its audio."""
    covered, last_file, reach = disk_array(scratch, count, np.bool_), None, 0
    for block in spans.sorted_blocks():
        for file, time, is_copy, value in block.tolist():
            reach, last_file = reach if file == last_file else 0, file
            if is_copy:
                covered[value] = time < reach
            else:
                reach = max(reach, value)
    return covered
