"""The split that a name stands for: "train", "dev", "test" or "test_NAME"."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train|training)|(?P<dev>dev|devel|development|val|valid|validation)"
    r"|(?P<test>test|testing|tst|eval|evaluation|h[eo]ld.?out))(?:set|data)?(?![a-z])"
)
_TRAIN_WITHOUT = re.compile(r"(?<![a-z])tr(ain)?[\W_](.*[\W_])?(no|not|without|wo)[\W_](dev|val|test|eval)")
# Words that describe a file or number a shard, and so are no part of a test set's name.
_FILLER = re.compile(
    r"(set|data|split|list|file|id|cut|recording|supervision|manifest|wav|audio|clip|text|label)s?"
    r"|metadata|trans(cri\w+)?|of|0\d+"
)
_ONE_NAME = re.compile(r"[\w-]{3,30}")
_MAX_SPLITS = 12


@lru_cache(1024)
def split_of(name: str) -> str | None:
    """By the last split word, so Kaldi's `train_dev` is dev. `cuts_test-clean.jsonl` is "test_clean"."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    if _TRAIN_WITHOUT.search(name):  # ESPnet's `tr_no_dev`
        return "train"
    words = list(_WORD.finditer(name))
    if not words or {"train", "test"} <= {word.lastgroup for word in words}:
        return None
    if words[-1].lastgroup != "test":
        return words[-1].lastgroup
    rest = re.findall(r"[^\W_]+", name[words[-1].end() :].partition(".")[0])
    return "_".join(["test", *(word for word in rest if not _FILLER.fullmatch(word))])


def split_of_value(value: str) -> str | None:
    """For a cell of a column whose name is unknown, so that it may also hold a sentence or a path."""
    return split_of(value) if _ONE_NAME.fullmatch(value) else None


def are_splits(values: set[str]) -> bool:
    """Whether a column with these distinct values gives splits: all are splits, or two of train, dev and test occur."""
    kinds = {split and split.partition("_")[0] for split in map(split_of_value, values)}
    return 0 < len(values) <= _MAX_SPLITS and (None not in kinds or len(kinds - {None}) > 1)


def split_of_path(parts: Iterable[str]) -> str | None:
    """A test set if any part names one, and otherwise the split of the innermost part that names any."""
    splits = list(filter(None, map(split_of, parts)))
    return max(filter(is_test, splits), key=len, default=splits[-1] if splits else None)


@lru_cache(4096)
def split_of_folder(folder: str, root: str) -> str | None:
    """The split that an audio folder's path names.

    Outside `root`, a name counts only if a train folder lies beside it, so that /dev/shm is not taken for a dev set.
    """
    if f"{folder}/".startswith(f"{root}/"):
        return split_of_path(folder.removeprefix(root).split("/"))
    while split_of(root.rpartition("/")[2]) != "train" and "/" in folder and not f"{root}/".startswith(f"{folder}/"):
        folder, _, name = folder.rpartition("/")
        if split_of(name) and any(each.name.lower().startswith("train") for each in Path(f"{folder}/").glob("*/")):
            return split_of(name)
    return None


def is_test(split: str | None) -> bool:
    return split is not None and split.startswith("test")


def is_held_out(split: str | None) -> bool:
    return split == "dev" or is_test(split)
