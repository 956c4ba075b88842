"""Make one corpus of several sources: no audio twice, and no id twice."""

import numpy as np

from manifests.preparing.spool import DEV, DROPPED, TRAIN, Spool, spans
from zipssl.data.cut import Cut, folder_of, hash_text
from zipssl.data.sorting import DiskTable, disk_array, mix
from zipssl.errors import UserError

_MAX_FOLDERS_IN_ID = 4


def drop_shared_audio(spool: Spool, fates: np.ndarray) -> None:
    """Of the sources that hold the very same audio, dev keeps it, or else one that has its transcript."""
    if len(spool.source_paths) < 2:
        return
    with DiskTable(spool.folder, "span", "rank", "source", "number") as claims:
        for rows in spool.table.blocks():
            rank = 2 * (rows["is_dev"] == 0) + (rows["text"] == 0)
            claims.extend(spans(rows), rank, rows["source"], rows["number"])
        for rows, leaders in claims.sorted_groups():
            fates[rows["number"][rows["source"] != leaders["source"]]] = DROPPED


def separate_ids(spool: Spool, fates: np.ndarray) -> np.ndarray:
    """Drop repeated entries, and give each cut the depth at which `qualified_id` is its own within its split."""
    depths = disk_array(spool.folder, len(spool), np.uint8)
    id_hashes = disk_array(spool.folder, len(spool), np.uint64)
    for depth in range(1, _MAX_FOLDERS_IN_ID + 2):
        clashes = False
        with DiskTable(spool.folder, "id", "source", "span", "text", "number", "id_is_given") as claims:
            for rows in spool.rows(fates, TRAIN, DEV):
                ids = np.where(depths[rows["number"]], id_hashes[rows["number"]], rows["id"])
                others = (rows[name] for name in ("text", "number", "id_is_given"))
                claims.extend(mix(ids, rows["is_dev"]), rows["source"], spans(rows), *others)
            for earlier, later in claims.sorted_repeats():
                is_repeat = _repeats(spool, earlier, later, is_as_given=depth == 1)
                fates[later["number"][is_repeat]] = DROPPED
                depths[earlier["number"][~is_repeat]] = depths[later["number"][~is_repeat]] = depth
                clashes |= not is_repeat.all()
        if not clashes:
            break
        for numbers, cuts in spool.batches():
            for index in np.flatnonzero(depths[numbers] == depth).tolist():
                number = numbers.start + index
                id_hashes[number] = hash_text(qualified_id(cuts[index], depth, number))
    return depths


def file_names_clash(spool: Spool) -> bool:
    """Whether two files have one stem, which then cannot serve as a recording's id."""
    with DiskTable(spool.folder, "file_name", "file") as files:
        for rows in spool.table.blocks():
            _, firsts = np.unique(rows["file"], return_index=True)
            files.extend(rows["file_name"][firsts], rows["file"][firsts])
        return any((earlier["file"] != later["file"]).any() for earlier, later in files.sorted_repeats())


def qualified_id(cut: Cut, depth: int, number: int) -> str:
    """The id behind the names of its folders, as in `anna-001`. If none tells it apart, it is numbered."""
    if depth > _MAX_FOLDERS_IN_ID:
        return f"{cut.id}-n{number}"
    return "-".join([*filter(None, folder_of(cut.audio).split("/")[-depth:]), cut.id])


def _repeats(spool: Spool, earlier: np.ndarray, later: np.ndarray, is_as_given: bool) -> np.ndarray:
    """Which pairs of namesakes say the same thing twice. A source that contradicts itself is refused."""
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
