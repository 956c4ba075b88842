"""Write the cuts of each split into the scratch folder, and with --pack their audio."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import msgspec
import numpy as np

from manifests.imported_labels import ImportedLabels
from manifests.ledger import Reason
from manifests.output import SHAR_FOLDER, SKIPPED_FILE, cuts_writer
from manifests.preparing.entries import output_entry
from manifests.preparing.merge import file_names_clash, qualified_id
from manifests.preparing.packing import Packed, SharWriter, pack_audio
from manifests.preparing.sources import record_cut
from manifests.preparing.spool import DEV, TRAIN, Spool
from manifests.readers.context import ReadContext
from manifests.results import SplitSize, count_cut, empty_split
from manifests.splits import is_test
from manifests.threads import count_threads, map_in_threads
from zipssl.data.corpus import cuts_path_of
from zipssl.data.cut import Cut
from zipssl.data.lhotse_format import encode_cut
from zipssl.errors import AudioError, UserError
from zipssl.messages import progress


def write_cuts(
    spool: Spool, depths: np.ndarray, labels: ImportedLabels | None, context: ReadContext
) -> tuple[dict[str, SplitSize], SplitSize, int]:
    """Returns the size of each split, that of all the test sets together, and how many cuts could not be packed."""
    settings, names_clash, all_tests, num_skipped = context.settings, file_names_clash(spool), empty_split(), 0
    even_if_empty = (TRAIN, DEV) if settings.source else ()
    sizes = {spool.outcomes[code]: empty_split() for code in spool.kept() if code in even_if_empty or spool.count(code)}
    with ExitStack() as stack:
        files = {split: stack.enter_context(cuts_writer(cuts_path_of(spool.folder, split))) for split in sizes}
        folders = {
            split: [each / SHAR_FOLDER / split for each in (spool.folder, settings.manifest_dir)] for split in sizes
        }
        shars = {split: stack.enter_context(closing(SharWriter(*folders[split]))) for split in sizes}
        for cut, split, packed in _final_cuts(spool, depths, context):
            if isinstance(packed, AudioError):
                num_skipped += 1
                _skip(cut, packed, num_skipped / len(spool.table), context)
                continue
            record_cut(cut, split, context)
            if split not in files:
                continue
            if packed or cut.entry:
                entry = shars[split].add(cut, packed, names_clash) if packed else output_entry(cut, names_clash)
                files[split].write(msgspec.json.encode(entry) + b"\n")
            else:
                files[split].write(encode_cut(cut, names_clash))
            count_cut(sizes[split], cut.duration_s or 0.0, bool(cut.text))
            if is_test(split):
                count_cut(all_tests, cut.duration_s or 0.0, bool(cut.text))
            elif labels is not None and cut.labels is not None:
                labels.add(split, cut)
    return sizes, all_tests, num_skipped


def _final_cuts(
    spool: Spool, depths: np.ndarray, context: ReadContext
) -> Iterator[tuple[Cut, str, Packed | AudioError | None]]:
    """Each cut with its final id and its outcome, and its audio if that is to be packed."""

    def finish(numbered: tuple[int, Cut]) -> tuple[Cut, str, Packed | AudioError | None]:
        number, cut = numbered
        split = spool.outcomes[spool.splits.item(number)]
        if depth := depths.item(number):
            cut.id = qualified_id(cut, depth, number)
        try:
            return cut, split, pack_audio(cut) if settings.pack and not isinstance(split, Reason) else None
        except AudioError as error:
            return cut, split, error

    settings = context.settings
    if not settings.pack:
        return map(finish, spool.numbered_cuts())
    finished = map_in_threads(finish, spool.numbered_cuts(), count_threads(settings.num_workers))
    return iter(progress(finished, "Packing", len(spool.table)))


def _skip(cut: Cut, error: AudioError, share_so_far: float, context: ReadContext) -> None:
    """Packing decodes audio of which measuring read only the header."""
    if share_so_far > context.settings.max_bad_fraction:
        raise UserError(error.cause, f"{error.remedy} To go on without such cuts, pass --max-bad-fraction 1.")
    with (context.scratch / SKIPPED_FILE).open("a", encoding="utf-8", errors="backslashreplace") as skipped:
        skipped.write(f"{cut.id}\t{error.cause}\n")
    context.note(f"skipped for its audio, and listed in {SKIPPED_FILE}", error.cause.rstrip("."))
    record_cut(cut, Reason.BAD_AUDIO, context)
