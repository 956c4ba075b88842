"""The steps of `manifests.prepare`, in order. No earlier output is replaced until all the input has passed."""

import codecs
import os
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np

from manifests.disk_dict import DiskDict
from manifests.imported_labels import ImportedLabels
from manifests.output import RECORD_FILE, SKIPPED_FILE, cuts_writer, install, scratch_in
from manifests.preparing.holdout import hold_out, shares_recordings
from manifests.preparing.measure import Measurer
from manifests.preparing.merge import drop_shared_audio, file_names_clash, qualified_id, separate_ids
from manifests.preparing.spool import DEV, DROPPED, TRAIN, Spool
from manifests.readers.context import Origin, ReadContext
from manifests.readers.folders import read_source
from manifests.results import PrepareResult, SplitSize, count_cut, empty_split
from manifests.settings import PrepareSettings
from manifests.threads import map_in_threads
from zipssl.data.corpus import Corpus, cuts_path_of
from zipssl.data.cut import Cut, where
from zipssl.data.lhotse_format import encode_cut
from zipssl.errors import AudioError, UserError
from zipssl.files import write_json
from zipssl.limits import LONGEST_TRANSCRIBED_S
from zipssl.messages import format_count, progress, say, warn
from zipssl.paths import SPLITS, labels_in

FORMAT_VERSION = 1
_GIVE_UP_CUTS = 2048  # If this many fail before any works, the audio is elsewhere, and reading on would take hours.
_TOO_LONG = "transcribed, so kept whole, but long enough for training to drop it (give start and end times)"


def prepare(settings: PrepareSettings) -> PrepareResult:
    _check_settings(settings)
    folder, context = settings.manifest_dir, ReadContext(settings)
    with (
        scratch_in(folder) as scratch,
        closing(Spool(scratch)) as spool,
        closing(DiskDict[bytes](str(scratch / "labels.db"))) as label_store,
    ):
        with (scratch / SKIPPED_FILE).open("w", encoding="utf-8", errors="backslashreplace") as skipped:
            num_skipped = sum(_read(path, False, context, spool, skipped) for path in dict.fromkeys(settings.source))
            num_skipped += _read(settings.dev, True, context, spool, skipped) if settings.dev else 0
        for source, count in spool.sources.items():
            if source.path.resolve() in (cuts_path_of(folder, split).resolve() for split in SPLITS):
                raise UserError(f"{source.path} is a source, and would be written over.", "Change --manifest-dir.")
            say(f"{source.path}: {source.format}, {format_count(count, 'cut')}" + " (dev)" * source.is_dev)
        spool.finish()
        drop_shared_audio(spool)
        depths = separate_ids(spool)
        held_out_by = _choose_dev(settings, spool)
        labels = ImportedLabels(label_store)
        sizes = _write(spool, depths, labels if settings.import_labels else None)

        install([cuts_path_of(scratch, split) for split in SPLITS], folder)
        (folder / SKIPPED_FILE).unlink(missing_ok=True)
        if num_skipped:
            os.replace(scratch / SKIPPED_FILE, folder / SKIPPED_FILE)
        corpora = {split: Corpus.of_split(folder, split) for split in SPLITS if sizes[split]["cuts"]}
        result = PrepareResult(
            sources=[{"path": each.path, "format": each.format, "cuts": n} for each, n in spool.sources.items()],
            skipped=num_skipped,
            duplicates=spool.count(DROPPED),
            held_out_by=held_out_by,
            train=sizes["train"],
            dev=sizes["dev"],
            labels=labels.write(labels_in(folder), corpora) if labels.num_cuts else None,
        )
        write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **result})
    context.print_notes()
    if result["duplicates"]:
        say(f"Left out {format_count(result['duplicates'], 'repeated cut')}.")
    return {**result, "manifest_dir": folder}


def _check_settings(settings: PrepareSettings) -> None:
    for path in [*settings.source, *filter(None, [settings.dev, settings.audio_root])]:
        if not path.exists():
            raise UserError(f"{path} does not exist.", "Check the path.")
    if settings.manifest_dir.is_file():
        raise UserError(f"--manifest-dir {settings.manifest_dir} is a file.", "Give a folder.")
    try:
        codecs.lookup(settings.encoding or "utf-8")
    except LookupError:
        raise UserError(f"--encoding {settings.encoding} is unknown.", "Give a name such as cp1252 or gbk.") from None


def _read(path: Path, is_dev: bool, context: ReadContext, spool: Spool, skipped: IO[str]) -> int:
    """Measure and spool all that `path` holds. Returns how many cuts were skipped for their audio."""
    settings, measurer = context.settings, Measurer(context.settings, spool.folder)
    items = progress(read_source(path, context), f"Reading {path.name}")
    recordings = (list(group) for _, group in groupby(items, lambda item: item[1].audio))

    def measure(recording: list[tuple[Origin, Cut]]) -> list[tuple[Origin, Cut, list[Cut] | AudioError]]:
        return [(source, cut, measurer.measure(cut)) for source, cut in recording]

    num_read, num_bad, first_error = 0, 0, None
    for outcomes in map_in_threads(measure, recordings, settings.num_workers):
        num_read += len(outcomes)
        for source, cut, outcome in outcomes:
            if isinstance(outcome, AudioError):
                cause = (f"{where(source.path, cut.line)}: " if cut.line else "") + outcome.cause
                skipped.write(f"{cut.id}\t{cause}\n")
                context.note(f"skipped for its audio, and listed in {SKIPPED_FILE}", cause.rstrip("."))
                first_error, num_bad = first_error or UserError(cause, outcome.remedy), num_bad + 1
                continue
            spool.add(outcome, source._replace(is_dev=True) if is_dev else source)
            if cut.text and (cut.duration_s or 0) > LONGEST_TRANSCRIBED_S:
                context.note(_TOO_LONG, cut.id)
        if num_bad == num_read >= _GIVE_UP_CUTS and settings.max_bad_fraction < 1:
            break
    if num_read == 0:
        raise UserError(f"{path} holds no audio and no cuts.", "Give a folder of audio, a manifest or a table.")
    if first_error and (num_bad == num_read or num_bad > settings.max_bad_fraction * num_read):
        advice = f"To go on without {num_bad:,} of the {num_read:,} cuts, pass --max-bad-fraction 1."
        if num_bad == num_read:
            advice = f"None of the {num_read:,} cuts read is usable." if num_read > 1 else ""
        raise UserError(first_error.cause, f"{first_error.remedy} {advice}".strip())
    return num_bad


def _choose_dev(settings: PrepareSettings, spool: Spool) -> str | None:
    """Hold out a dev set unless one was given. Returns the unit that was held out."""
    if not spool.count(TRAIN):
        raise UserError("Every cut is in the dev set, so none is left to train on.", "Leave out --dev.")
    unit = None
    if settings.dev_fraction and not spool.count(DEV):
        unit = hold_out(spool, settings.dev_fraction, settings.seed)
        if unit is None:
            warn("the corpus has a single cut, so the dev set is empty. Training needs more audio, or --dev")
    if shares_recordings(spool):
        warn("train and dev have recordings in common, so results on dev will be too optimistic")
    return unit


def _write(spool: Spool, depths: np.ndarray, labels: ImportedLabels | None) -> dict[str, SplitSize]:
    names_clash, sizes = file_names_clash(spool), {split: empty_split() for split in SPLITS}
    with ExitStack() as stack:
        files = [stack.enter_context(cuts_writer(cuts_path_of(spool.folder, split))) for split in SPLITS]
        for number, cut in enumerate(spool.cuts()):
            if (code := spool.splits.item(number)) == DROPPED:
                continue
            if depth := depths.item(number):
                cut.id = qualified_id(cut, depth, number)
            files[code].write(encode_cut(cut, names_clash))
            count_cut(sizes[SPLITS[code]], cut.duration_s or 0.0, bool(cut.text))
            if labels is not None and cut.labels is not None:
                labels.add(SPLITS[code], cut)
    return sizes
