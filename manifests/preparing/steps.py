"""The steps of `manifests.prepare`, in order. No earlier output is replaced until all the input has passed."""

import codecs
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from manifests.imported_labels import ImportedLabels
from manifests.output import PREVIOUS_FOLDER, RECORD_FILE, SKIPPED_FILE, cuts_writer, install, scratch_in
from manifests.preparing.gather import Gatherer
from manifests.preparing.holdout import hold_out, shares_recordings
from manifests.preparing.measure import Measurer
from manifests.preparing.merge import drop_shared_audio, file_names_clash, qualified_id, separate_ids
from manifests.preparing.spool import DEV, DROPPED, TRAIN, Spool
from manifests.readers.columns import parse_column_flags
from manifests.readers.options import ReadOptions
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus, cuts_path_of
from zipssl.data.lhotse_format import encode_cut
from zipssl.errors import UserError
from zipssl.files import write_json
from zipssl.messages import say, warn
from zipssl.paths import SPLITS, labels_in

if TYPE_CHECKING:
    from manifests.prepare import PrepareSettings

FORMAT_VERSION = 1


def prepare(settings: "PrepareSettings") -> dict[str, Any]:
    folder = settings.manifest_dir
    options = _read_options(settings)
    with scratch_in(folder) as scratch, Spool(scratch) as spool, ImportedLabels(scratch, SPLITS) as labels:
        result = _gather(settings, options, spool)
        fates = spool.given_fates()
        drop_shared_audio(spool, fates)
        depths = separate_ids(spool, fates)
        result["duplicates"] = sum(map(len, spool.rows(fates, DROPPED)))
        result["held_out_by"] = _split(settings, spool, fates)
        _write(spool, fates, depths, labels if settings.import_labels else None)
        result |= {split: _figures(spool, fates, fate) for fate, split in enumerate(SPLITS)}

        if install([cuts_path_of(scratch, split) for split in SPLITS], folder):
            warn(
                f"the cuts in {folder} have changed; the earlier ones are now in {folder / PREVIOUS_FOLDER}. "
                "Labels and runs made from those may have to be made again"
            )
        (folder / SKIPPED_FILE).unlink(missing_ok=True)
        if result["skipped"]:
            os.replace(scratch / SKIPPED_FILE, folder / SKIPPED_FILE)
        corpora = {split: Corpus.of_split(folder, split) for split in SPLITS if result[split]["cuts"]}
        result["labels"] = labels.store(labels_in(folder), corpora) if labels.num_cuts else None
        write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **result})
    for sentence in options.notes.sentences():
        warn(sentence)
    if result["duplicates"]:
        say(f"{result['duplicates']:,} cuts were listed more than once, and are kept once.")
    return {"manifest_dir": folder, **result}


def _read_options(settings: "PrepareSettings") -> ReadOptions:
    for path in [*settings.source, *filter(None, [settings.dev, settings.audio_root])]:
        if not path.exists():
            raise UserError(f"{path} does not exist.", "Check the path.")
    if settings.manifest_dir.is_file():
        raise UserError(f"--manifest-dir {settings.manifest_dir} is a file.", "Give a folder.")
    try:
        codecs.lookup(settings.encoding or "utf-8")
    except LookupError:
        raise UserError(f"--encoding {settings.encoding} is unknown.", "Give a name such as cp1252 or gbk.") from None
    return ReadOptions(
        settings.manifest_dir,
        settings.max_cut_duration,
        settings.allow_commands,
        settings.encoding,
        settings.audio_root,
        parse_column_flags(settings.columns),
        settings.dev,
    )


def _gather(settings: "PrepareSettings", options: ReadOptions, spool: Spool) -> dict[str, Any]:
    measurer = Measurer(settings.manifest_dir, spool.folder, settings.max_cut_duration, settings.trust_manifests)
    with (spool.folder / SKIPPED_FILE).open("w", encoding="utf-8", errors="backslashreplace") as skipped:
        gatherer = Gatherer(spool, measurer, options, skipped, settings.num_workers)
        for path in dict.fromkeys(settings.source):
            gatherer.gather(path, False, settings.max_bad_fraction)
        if settings.dev:
            gatherer.gather(settings.dev, True, settings.max_bad_fraction)
    outputs = [cuts_path_of(settings.manifest_dir, split).resolve() for split in SPLITS]
    sources = []
    for source, count in gatherer.counts.items():
        if source.path.resolve() in outputs:
            raise UserError(f"{source.path} is a source, and would be written over.", "Give another --manifest-dir.")
        say(f"{source.path}: {source.format}, {count:,} cuts" + " (dev)" * source.is_dev)
        sources.append({"path": source.path, "format": source.format, "cuts": count})
    return {"sources": sources, "skipped": gatherer.num_skipped}


def _split(settings: "PrepareSettings", spool: Spool, fates: np.ndarray) -> str | None:
    """Hold out a dev set unless one was given, and name the unit that was held out."""
    if not any(map(len, spool.rows(fates, TRAIN))):
        raise UserError("Every cut is in the dev set, so none is left to train on.", "Leave out --dev.")
    unit = None
    if settings.dev_fraction and not any(map(len, spool.rows(fates, DEV))):
        unit = hold_out(spool, fates, settings.dev_fraction, settings.seed)
        if unit is None:
            warn("the corpus has a single cut, so the dev set is empty. Training needs more audio, or --dev")
    if shares_recordings(spool, fates):
        warn("train and dev have recordings in common, so results on dev will flatter the model")
    return unit


def _write(spool: Spool, fates: np.ndarray, depths: np.ndarray, labels: ImportedLabels | None) -> None:
    names_clash = file_names_clash(spool)
    with ExitStack() as stack:
        files = [stack.enter_context(cuts_writer(cuts_path_of(spool.folder, split))) for split in SPLITS]
        for numbers, cuts in spool.batches():
            decisions = zip(cuts, fates[numbers].tolist(), depths[numbers].tolist(), strict=True)
            for number, (cut, fate, depth) in enumerate(decisions, numbers.start):
                if fate == DROPPED:
                    continue
                if depth:
                    cut.id = qualified_id(cut, depth, number)
                files[fate].write(encode_cut(cut, names_clash))
                if labels is not None and cut.labels is not None:
                    labels.add(SPLITS[fate], cut)


def _figures(spool: Spool, fates: np.ndarray, fate: int) -> dict[str, Any]:
    sums = np.zeros(4, np.int64)
    for rows in spool.rows(fates, fate):
        transcribed = rows["samples"][rows["text"] != 0]
        sums += [len(rows), int(rows["samples"].sum()), len(transcribed), int(transcribed.sum())]
    cuts, samples, transcribed_cuts, transcribed_samples = sums.tolist()
    return {
        "cuts": cuts,
        "hours": samples / SAMPLE_RATE / 3600,
        "transcribed_cuts": transcribed_cuts,
        "transcribed_hours": transcribed_samples / SAMPLE_RATE / 3600,
    }
