"""The ledger: what became of every audio file, transcript and text file that `manifests.prepare` met."""

import os
from collections import Counter
from enum import StrEnum
from pathlib import Path

import numpy as np

from manifests.mirror import unmirrored
from manifests.results import LedgerCounts, LedgerResult
from manifests.splits import is_test
from zipssl.data.sorting import DiskTable, disk_array
from zipssl.files import atomic_write
from zipssl.messages import format_count, warn
from zipssl.urls import is_url

_MAX_LISTED = 100


class Item(StrEnum):
    AUDIO = "audio file"
    TRANSCRIPT = "transcript"
    TEXT_FILE = "text file"


class Reason(StrEnum):
    """Why an item was left out. Of several reasons for one item, the first here counts."""

    LEAKED = "the same audio is in dev or test"
    REPLACED_DEV = "in the corpus's own dev set, which --dev replaces"
    NOISE = "named as noise; give it as a source to use it"
    BAD_AUDIO = "the audio is unusable; see skipped.txt"
    REPEATED = "listed more than once"
    AUGMENTED = "a mixed, padded or perturbed copy"
    OUTSIDE_CUT = "a supervision of its cut lies outside the cut, or has no text"
    NO_FILE = "its text file does not exist"
    OVERRULED = "its audio has another transcript"
    UNUSED_AUDIO = "its audio is not in the corpus, or a manifest leaves it untranscribed"
    AMBIGUOUS = "audio in several folders has its name; put the folder before the name"
    NO_AUDIO = "it matches no audio"
    UNLISTED = "no manifest that was read lists it"
    SIDECAR = "a manifest or another text file was read for its audio instead"
    OTHER_MANIFEST = "another manifest of its folder was read instead; give it as a source to use it"
    ARCHIVE = "an archive in a tree that has other audio or manifests; give it as a source to use it"
    LINK = "a link or sparse file in a tar; write it with `tar --dereference --hard-dereference`, without --sparse"
    UNREAD_SPLIT = "named like a split, but not understood; give the held-out audio with --dev or --test"
    UNRECOGNISED = "not recognised as a manifest or as transcripts; a known corpus may need --recipe"
    DOCUMENT = "documentation"


_USED = ("test", "dev", "train", "read")
_OUTCOMES = [(item, outcome) for item in Item for outcome in (*_USED, *Reason)]
_CODES = {pair: code for code, pair in enumerate(_OUTCOMES)}


class Ledger:
    """An item may be recorded many times, by any step. Its best outcome counts: a split comes before any reason."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._table = DiskTable(scratch, "item", "code", "number")
        self._left_out = (scratch / "ledger").open("w+b")  # A line for each record that has a reason.
        self._num_left_out = 0

    def close(self) -> None:
        self._table.close()
        self._left_out.close()

    def record(self, item: Item, place: Path | str, outcome: str) -> None:
        """`place` identifies the item: a path, or a path and a line. `outcome` is a split, "read" or a Reason."""
        place = str(place)
        place = unmirrored(place if place.startswith("/") or is_url(place) else os.path.abspath(place))
        code = _CODES[item, "test" if is_test(outcome) else outcome]
        self._table.append(hash((item, place)) % 2**64, code, self._num_left_out)
        if isinstance(outcome, Reason):
            line = f"{item}\t{' '.join(place.splitlines())}\t{outcome}\n"
            self._left_out.write(line.encode(errors="backslashreplace"))
            self._num_left_out += 1

    def settle(self, left_out_path: Path, lacks_transcripts: bool) -> LedgerResult:
        """Count the outcomes, list what was left out in a file, and warn of it."""
        counts, is_final = Counter[tuple[Item, str]](), disk_array(self._scratch, self._num_left_out, np.bool_)
        has_reason = np.array([isinstance(outcome, Reason) for _, outcome in _OUTCOMES])
        for rows in self._table.sorted_firsts():
            codes = rows["code"].astype(int)
            counts.update({_OUTCOMES[code]: count for code, count in enumerate(np.bincount(codes).tolist())})
            is_final[rows["number"][has_reason[codes]]] = True
        examples: dict[tuple[str, str], list[str]] = {}
        self._left_out.seek(0)
        with atomic_write(left_out_path) as file:
            for line in (line for line, final in zip(self._left_out, is_final, strict=True) if final):
                file.write(line)
                item, *place, reason = line.decode()[:-1].split("\t")
                if len(places := examples.setdefault((item, reason), [])) < _MAX_LISTED:
                    places.append("\t".join(place))
        quiet = {Reason.REPEATED, Reason.BAD_AUDIO, Reason.DOCUMENT, None if lacks_transcripts else Reason.UNRECOGNISED}
        for (item, reason), places in examples.items():
            if reason not in quiet:
                count = counts[Item(item), reason]
                named = "; ".join(places[:3]) + (f"; and {count - 3:,} more" if count > 3 else "")
                warn(f"{format_count(count, item)} left out ({reason}): {named}")

        def counts_of(item: Item) -> LedgerCounts:
            test, dev, train = (counts[item, split] for split in _USED[:3])
            left_out = {str(reason): counts[item, reason] for reason in Reason if counts[item, reason]}
            found = train + dev + test + sum(left_out.values())
            return LedgerCounts(found=found, train=train, dev=dev, test=test, left_out=left_out)

        unread = [place for (item, _), places in examples.items() if item == Item.TEXT_FILE for place in places]
        return LedgerResult(
            audio_files=counts_of(Item.AUDIO),
            transcripts=counts_of(Item.TRANSCRIPT),
            num_unread_files=counts_of(Item.TEXT_FILE)["found"],
            unread_files=unread,
        )
