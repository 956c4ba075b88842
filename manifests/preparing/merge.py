"""Make one corpus of several sources: no audio twice, and no id twice."""

import numpy as np

from manifests.preparing.spool import LEAKED, OVERRULED, REPEATED, Claim, Spool, span_hashes
from zipssl.data.cut import Cut, folder_of, hash_text
from zipssl.data.sorting import DiskTable, disk_array, mix
from zipssl.errors import UserError

_MAX_FOLDERS_IN_ID = 4


def drop_shared_audio(spool: Spool) -> None:
    """Keep one copy of audio that several sources list: in the most held-out split, and with a transcript if any."""
    if len(spool.source_numbers) < 2:
        return
    with DiskTable(spool.folder, "span", "claim", "source", "split", "number") as table:
        for rows in spool.table.blocks():
            table.extend(span_hashes(rows), *(rows[name] for name in ("claim", "source", "split", "number")))
        for rows, leaders in table.sorted_groups():
            # A flag is always obeyed, and a corpus's test sets may overlap.
            are_tests = (rows["claim"] == Claim.NAMED_TEST) & (leaders["claim"] == Claim.NAMED_TEST)
            follows = (rows["source"] != leaders["source"]) & (rows["claim"] > Claim.FLAGGED_DEV) & ~are_tests
            spool.splits[rows["number"][follows]] = leaders["split"][follows]
    with DiskTable(spool.folder, "span", "lacks_text", "claim", "source", "number", "text", "split") as table:
        for rows in spool.table.blocks():
            keys = mix(span_hashes(rows), spool.splits[rows["number"]])
            table.extend(
                keys, rows["text"] == 0, *(rows[name] for name in ("claim", "source", "number", "text", "split"))
            )
        for rows, leaders in table.sorted_groups():
            cases = [rows["text"] == 0, rows["split"] != leaders["split"], rows["text"] != leaders["text"]]
            reasons = np.select(cases, [REPEATED, LEAKED, OVERRULED], REPEATED)
            is_dropped = rows["source"] != leaders["source"]
            spool.splits[rows["number"][is_dropped]] = reasons[is_dropped]


def separate_ids(spool: Spool) -> np.ndarray:
    """Drop repeated entries. Returns, for each cut, how many folder names make its id unique within its split."""
    depths = disk_array(spool.folder, len(spool.table), np.uint8)
    id_hashes = disk_array(spool.folder, len(spool.table), np.uint64)
    for depth in range(1, _MAX_FOLDERS_IN_ID + 2):
        clashes = False
        with DiskTable(spool.folder, "id", "source", "span", "text", "number", "id_is_given") as table:
            for rows in spool.rows(*spool.kept()):
                ids = np.where(depths[rows["number"]], id_hashes[rows["number"]], rows["id"])
                others = (rows[name] for name in ("text", "number", "id_is_given"))
                table.extend(mix(ids, spool.splits[rows["number"]]), rows["source"], span_hashes(rows), *others)
            for earlier, later in table.sorted_repeats():
                is_repeat = _repeats(spool, earlier, later, is_as_given=depth == 1)
                spool.splits[later["number"][is_repeat]] = REPEATED
                depths[earlier["number"][~is_repeat]] = depths[later["number"][~is_repeat]] = depth
                clashes |= not is_repeat.all()
        if not clashes:
            break
        for number, cut in enumerate(spool.cuts()):
            if depths.item(number) == depth:
                id_hashes[number] = hash_text(qualified_id(cut, depth, number))
    return depths


def file_names_clash(spool: Spool) -> bool:
    """Whether two files have one stem, which then cannot serve as a recording's id."""
    with DiskTable(spool.folder, "file_name", "file") as files:
        for rows in spool.table.blocks():
            _, firsts = np.unique(rows["file"], return_index=True)
            files.extend(rows["file_name"][firsts], rows["file"][firsts])
        return any((earlier["file"] != later["file"]).any() for earlier, later in files.sorted_repeats())


def qualified_id(cut: Cut, depth: int, number: int) -> str:
    """The id prefixed with `depth` folder names, as in `anna-001`, or numbered if folders do not make it unique."""
    if depth > _MAX_FOLDERS_IN_ID:
        return f"{cut.id}-n{number}"
    return "-".join([*filter(None, folder_of(cut.audio).split("/")[-depth:]), cut.id])


def _repeats(spool: Spool, earlier: np.ndarray, later: np.ndarray, is_as_given: bool) -> np.ndarray:
    """Which pairs of cuts with one id are exact repeats. A source that contradicts itself is refused."""
    same_source = (earlier["source"] == later["source"]) & is_as_given
    same_audio = same_source & (earlier["span"] == later["span"])
    is_repeat = same_audio & (earlier["text"] == later["text"])
    for index in np.flatnonzero(~is_repeat & (same_audio | (same_source & (later["id_is_given"] == 1))))[:1]:
        pair = sorted([earlier[index], later[index]], key=lambda row: row["number"])
        (_, first), (cut, second) = map(spool.look_up, pair)
        if same_audio[index]:
            raise UserError(f"{second}: {cut.id} has another transcript at {first}.", "Keep one of the two.")
        raise UserError(f"{second}: the id {cut.id} is a duplicate of that at {first}.", "Give each cut its own id.")
    return is_repeat
