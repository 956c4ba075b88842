"""Read and measure every source into the spool, each cut with the split that a flag or its corpus asks for."""

import os
import re
from itertools import groupby
from pathlib import Path
from typing import IO, NamedTuple

from manifests.ledger import Item, Reason
from manifests.output import SKIPPED_FILE
from manifests.preparing.copies import without_copies
from manifests.preparing.measure import Measurer
from manifests.preparing.spool import Claim, Spool
from manifests.readers.archives import archive_by_name
from manifests.readers.context import Origin, ReadContext
from manifests.readers.folders import read_source
from manifests.readers.recipes import read_by_recipe
from manifests.settings import PrepareSettings
from manifests.splits import is_test, split_of
from manifests.threads import count_threads, map_in_threads
from zipssl.data.cut import Cut, folder_of, has_audio_suffix, speaker_group_of, where
from zipssl.data.utterances import SHORT_S
from zipssl.errors import AudioError, UserError
from zipssl.limits import LONGEST_TRANSCRIBED_S
from zipssl.messages import progress
from zipssl.paths import split_named_source
from zipssl.storage.address import as_member
from zipssl.urls import as_path, is_url

_GIVE_UP_CUTS = 2048  # If this many fail before any works, the audio is elsewhere, and reading on would take hours.
_TOO_LONG = "transcribed, so kept whole, but long enough for training to drop it (give start and end times)"


class Argument(NamedTuple):
    path: Path
    flagged_split: str | None = None  # Given by --dev or --test. It overrides the corpus's own splits.
    named_split: str | None = None  # Given by the source's own name, so that `corpus/*` keeps corpus/test apart.


def arguments_of(settings: PrepareSettings) -> list[Argument]:
    arguments = []
    for path in settings.source:
        split = split_of(path.name) if len(settings.source) > 1 and not has_audio_suffix(path.name) else None
        if len(settings.source) > 1 and archive_by_name(path.name):  # as in `corpus/*/*.tar`
            split = split or split_of(path.parent.name)
        arguments.append(Argument(path, None, None if split == "dev" and settings.dev else split))
    arguments += [Argument(path, "dev") for path in settings.dev]
    tests = list(map(_parse_test, settings.test))
    unnamed = {path.absolute().parts for name, path in tests if not name}
    for name, path in tests:
        words = [name] if name else _distinct_words(path.absolute().parts, unnamed)
        arguments.append(Argument(path, "_".join(["test", *words])))
    return list(dict.fromkeys(arguments))


def _distinct_words(parts: tuple[str, ...], paths: set[tuple[str, ...]]) -> list[str]:
    """The words in the shortest end of a path that tells it from the other `paths`."""
    start, others = len(parts), paths - {parts}
    while others:
        start -= 1
        others = {other for other in others if other[start - len(parts) :] == parts[start:]}
    names = (re.sub(r"^(cuts)?[_-]?test|[\W_]+", " ", part.partition(".")[0]) for part in parts[start:])
    return " ".join(names).split()


def _parse_test(word: str) -> tuple[str, Path]:
    name, source = split_named_source(word)
    if name is not None and not (re.fullmatch(r"\w[\w.-]{0,99}", name) and source):
        raise UserError(f"--test cannot be {word!r}.", "Give SOURCE, or NAME=SOURCE with a one-word name.")
    return name or "", as_path(source)


def read_argument(
    number: int,
    argument: Argument,
    flagged_splits: set[str | None],
    context: ReadContext,
    spool: Spool,
    skipped: IO[str],
) -> int:
    """Measure and spool all that the argument holds. Returns how many cuts were skipped for their audio."""
    settings, measurer, path = context.settings, Measurer(context.settings, spool.folder), argument.path
    recipe = None if argument.flagged_split else settings.recipe
    items = read_by_recipe(recipe, path, context) if recipe else read_source(path, context)
    items = items if settings.keep_copies else without_copies(items, context)
    root = str(path if is_url(str(path)) else os.path.abspath(path))
    groups = groupby(progress(items, f"Reading {path.name}"), lambda item: item[1].audio)

    def measure(recording: list[tuple[Origin, Cut]]) -> list[tuple[Origin, Cut, list[Cut] | AudioError]]:
        for _, cut in recording:
            cut.language = cut.language or settings.language
        return [(source, cut, measurer.measure(cut)) for source, cut in recording]

    num_read, num_skipped, num_bad, first_error = 0, 0, 0, None
    for outcomes in map_in_threads(measure, (list(group) for _, group in groups), count_threads(settings.num_workers)):
        num_read += len(outcomes)
        for source, cut, outcome in outcomes:
            split, claim = _split_and_claim(cut.split, argument, flagged_splits, settings)
            if not isinstance(outcome, AudioError):
                for piece in outcome:
                    _name_speaker_group(piece, root, number)
                spool.add(outcome, number, source, split, claim)
                if cut.text and (cut.duration_s or 0) > LONGEST_TRANSCRIBED_S:
                    context.note(_TOO_LONG, cut.id)
                continue
            cause = (f"{where(source.path, cut.line)}: " if cut.line else "") + outcome.cause
            skipped.write(f"{cut.id}\t{cause}\n")
            context.note(f"skipped for its audio, and listed in {SKIPPED_FILE}", cause.rstrip("."))
            record_cut(cut, Reason.BAD_AUDIO, context)
            first_error, num_skipped = first_error or UserError(cause, outcome.remedy), num_skipped + 1
            # A corpus's test audio is often not downloaded, and training does not need it.
            num_bad += not (isinstance(split, Reason) or claim == Claim.NAMED_TEST)
        if num_bad == num_read >= _GIVE_UP_CUTS and settings.max_bad_fraction < 1:
            break
    if num_read == 0:
        raise UserError(f"{path} holds no audio and no cuts.", "Give a folder of audio, a manifest or a table.")
    if first_error and (num_skipped == num_read or num_bad > settings.max_bad_fraction * num_read):
        advice = f"To go on without {num_skipped:,} of the {num_read:,} cuts, pass --max-bad-fraction 1."
        if num_skipped == num_read:
            advice = f"None of the {num_read:,} cuts read is usable." if num_read > 1 else ""
        raise UserError(first_error.cause, f"{first_error.remedy} {advice}".strip())
    return num_skipped


def _name_speaker_group(cut: Cut, root: str, source_number: int) -> None:
    """Short clips are joined by speaker, or else by folder. So that a run does not depend on where the corpus lies,
    their folder is named from the source down. lhotse's cuts stay as they are.
    """
    if cut.speaker or (cut.duration_s or 0.0) >= SHORT_S or (cut.entry and not as_member(cut.audio)):
        return
    if not (cut.speaker_group or cut.recording_id):
        folder = speaker_group_of(cut) + "/"
        inside = next((f"{each}/" for each in (root, folder_of(root)) if folder.startswith(f"{each}/")), "")
        cut.speaker_group = f"{source_number}/{folder.removeprefix(inside).strip('/')}"


def record_cut(cut: Cut, outcome: str, context: ReadContext) -> None:
    for file in cut.files():
        context.ledger.record(Item.AUDIO, file, outcome)
    if cut.text:
        context.ledger.record(Item.TRANSCRIPT, cut.text_source or cut.audio, outcome)


def _split_and_claim(
    named: str | None, argument: Argument, flagged_splits: set[str | None], settings: PrepareSettings
) -> tuple[str, Claim]:
    if flagged := argument.flagged_split:
        return flagged, Claim.FLAGGED_DEV if flagged == "dev" else Claim.FLAGGED_TEST
    split = (settings.corpus_splits and (named or argument.named_split)) or "train"
    if split == "dev":
        return Reason.REPLACED_DEV if settings.dev else "dev", Claim.NAMED_DEV
    if is_test(split):
        return f"{split}_corpus" if split in flagged_splits else split, Claim.NAMED_TEST
    return (Reason.NOISE, Claim.NAMED_NOISE) if split == "noise" else ("train", Claim.UNASSIGNED)
