"""The steps of `manifests.prepare`, in order. No earlier output is replaced until all the input has passed."""

import codecs
import os
from contextlib import ExitStack, closing
from itertools import starmap
from pathlib import Path

from manifests.disk_dict import DiskDict
from manifests.imported_labels import ImportedLabels
from manifests.leaks import HeldOutAudio, overlap
from manifests.mirror import expand_shards
from manifests.output import LEFT_OUT_FILE, RECORD_FILE, SHAR_FOLDER, SKIPPED_FILE, install, scratch_in
from manifests.preparing.holdout import hold_out
from manifests.preparing.merge import drop_shared_audio, separate_ids
from manifests.preparing.sources import Argument, arguments_of, read_argument
from manifests.preparing.spool import DEV, LEAKED, OVERRULED, REPEATED, REPLACED_DEV, TRAIN, Claim, Spool
from manifests.preparing.writing import write_cuts
from manifests.readers.context import ReadContext
from manifests.results import PrepareResult, empty_split
from manifests.settings import PrepareSettings
from manifests.splits import is_test
from zipssl.data.corpus import Corpus, cuts_path_of
from zipssl.errors import UserError
from zipssl.files import write_json
from zipssl.messages import format_count, say, warn
from zipssl.paths import SPLITS, labels_in
from zipssl.urls import is_url

FORMAT_VERSION = 1
_OPTIMISTIC = "train shares recordings with dev or test, whose results will be too optimistic"


def prepare(settings: PrepareSettings) -> PrepareResult:
    folder, arguments = settings.manifest_dir, arguments_of(settings)
    _check_settings(settings, arguments)
    with scratch_in(folder) as scratch, ExitStack() as stack:
        context, spool = ReadContext(settings, scratch), stack.enter_context(closing(Spool(scratch)))
        stack.callback(context.ledger.close)
        labels = ImportedLabels(stack.enter_context(DiskDict[bytes](str(scratch / "labels.db"))))
        with (scratch / SKIPPED_FILE).open("w", encoding="utf-8", errors="backslashreplace") as skipped:
            flagged = {each.flagged_split for each in arguments}
            num_skipped = sum(read_argument(*each, flagged, context, spool, skipped) for each in enumerate(arguments))
        _report_sources(spool, folder)
        spool.finish()
        has_train = spool.count(TRAIN) > 0
        drop_shared_audio(spool)
        if settings.source and not has_train:
            _train_on_what_there_is(spool)
        depths = separate_ids(spool)
        held_out_by = _finish_splits(spool, context) if settings.source else None
        sizes, all_tests, num_unpacked = write_cuts(spool, depths, labels if settings.import_labels else None, context)
        num_skipped += num_unpacked

        install([*scratch.glob(SHAR_FOLDER), *(cuts_path_of(scratch, split) for split in sizes)], folder)
        (folder / SKIPPED_FILE).unlink(missing_ok=True)
        if num_skipped:
            os.replace(scratch / SKIPPED_FILE, folder / SKIPPED_FILE)
        corpora = {split: Corpus.of_split(folder, split) for split in SPLITS if split in sizes and sizes[split]["cuts"]}
        lacks_transcripts = any(size["transcribed_cuts"] < size["cuts"] for size in sizes.values())
        result = PrepareResult(
            sources=[{**source._asdict(), "cuts": count} for source, count in spool.sources.items()],
            skipped=num_skipped,
            duplicates=spool.count(REPEATED) + spool.count(OVERRULED),
            held_out_by=held_out_by,
            train=sizes.get("train", empty_split()),
            dev=sizes.get("dev", empty_split()),
            test=all_tests,
            test_sets={split: size for split, size in sizes.items() if is_test(split)},
            ledger=context.ledger.settle(folder / LEFT_OUT_FILE, lacks_transcripts),
            labels=labels.write(labels_in(folder), corpora) if labels.num_cuts else None,
        )
        write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **result})
    context.print_notes()
    if result["duplicates"]:
        say(f"Left out {format_count(result['duplicates'], 'repeated cut')}.")
    return {**result, "manifest_dir": folder}


def _check_settings(settings: PrepareSettings, arguments: list[Argument]) -> None:
    if not settings.source and not settings.test:
        raise UserError("SOURCE is missing.", "Give a folder of audio, a manifest or a table.")
    if not settings.source and any(cuts_path_of(settings.manifest_dir, split).exists() for split in SPLITS):
        cause = f"{settings.manifest_dir} has train or dev cuts, which may hold the audio of --test."
        raise UserError(cause, "Give their sources too, so that it is kept out of train, or another --manifest-dir.")
    for path in [*(argument.path for argument in arguments), *filter(None, [settings.audio_root])]:
        if is_url(str(path)) and settings.recipe and path in settings.source:
            raise UserError(f"lhotse's recipes cannot read {path}.", "Download the corpus, or drop --recipe.")
        for file in () if is_url(str(path)) or path.exists() else expand_shards(str(path)):
            if not os.path.exists(file):
                raise UserError(f"{file} does not exist.", "Check the path.")
    if settings.manifest_dir.is_file():
        raise UserError(f"--manifest-dir {settings.manifest_dir} is a file.", "Give a folder.")
    try:
        codecs.lookup(settings.encoding or "utf-8")
    except LookupError:
        raise UserError(f"--encoding {settings.encoding} is unknown.", "Give a name such as cp1252 or gbk.") from None


def _report_sources(spool: Spool, folder: Path) -> None:
    outputs = {cuts_path_of(folder, spool.outcomes[code]).resolve() for code in spool.kept()}
    for (path, form, split), count in spool.sources.items():
        if path.resolve() in outputs:
            raise UserError(f"{path} is a source, and would be written over.", "Give another --manifest-dir.")
        say(f"{path}: {form}, {format_count(count, 'cut')}" + f" ({split})" * (split != "train"))


def _train_on_what_there_is(spool: Spool) -> None:
    """If the sources have no train split, as with a folder that holds only `dev-clean`, another takes its place."""
    for claim, name in {Claim.NAMED_DEV: "dev", Claim.NAMED_NOISE: "noise", Claim.NAMED_TEST: "test"}.items():
        for rows in spool.table.blocks():
            is_unmoved = spool.splits[rows["number"]] == rows["split"]
            spool.splits[rows["number"][(rows["claim"] == claim) & is_unmoved]] = TRAIN
        if spool.count(TRAIN):
            warn(f"the sources have no train split, so what they name {name} is the train set. Do not score on it")
            return


def _finish_splits(spool: Spool, context: ReadContext) -> str | None:
    """Hold out a dev set unless there is one, and keep held-out audio out of train. Returns the unit held out."""
    unit = None
    _guard_train(spool, context, [*(code for code in spool.kept() if code != TRAIN), REPLACED_DEV])
    if context.settings.dev_fraction and spool.count(TRAIN) and not spool.count(DEV):
        if unit := hold_out(spool, context.settings.dev_fraction, context.settings.seed):
            _guard_train(spool, context, [DEV], moves_copies=True)
        else:
            warn("the corpus has a single cut, so the dev set is empty. Training needs more audio, or --dev")
    if not spool.count(TRAIN):
        cause = "Every cut is in dev or test, or shares their audio, so none is left to train on."
        raise UserError(cause, "Give --dev and --test only part of the audio, or pass --corpus-splits 0.")
    return unit


def _guard_train(spool: Spool, context: ReadContext, splits: list[int], moves_copies: bool = False) -> None:
    """The last guard, whatever the readers proposed: no train cut keeps audio of `splits`.

    `moves_copies` is for a dev set that was drawn at random. Copies of its files join it, unless they are all of train.
    """
    if not any(map(spool.count, splits)):
        return
    held_out, copies = HeldOutAudio(spool.cuts(*splits), spool.cuts(TRAIN)), {}
    for number, cut in spool.numbered_cuts(TRAIN):
        pairs = held_out.shared_with(cut)
        if moves_copies and pairs and all(other.audio != part.audio for part, other in pairs):
            copies[number] = cut.audio
        elif any(starmap(overlap, pairs)):
            spool.splits[number] = LEAKED
        elif pairs or held_out.is_placeholder:
            context.note(_OPTIMISTIC, cut.audio)
    if len(copies) < spool.count(TRAIN):
        spool.splits[list(copies)] = DEV
    elif copies:
        context.note(_OPTIMISTIC, min(copies.values()))
