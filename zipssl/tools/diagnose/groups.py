"""The tree of modules, from the dotted names of their tensors."""

import re
from collections.abc import Collection, Iterable

_PART = re.compile(r"encoder\.\w+(\.\d+)?|\w+")


def tensors_by_module(names: Collection[str]) -> dict[str, list[str]]:
    """A tensor that sits beside submodules, such as encoder.mask_emb, counts as a module of its own."""
    parents, modules = _ancestors(name.rpartition(".")[0] for name in names), dict[str, list[str]]()
    for name in names:
        owner = name.rpartition(".")[0]
        modules.setdefault(name if owner in parents else owner, []).append(name)
    return modules


def members(group: str, modules: Iterable[str]) -> list[str]:
    return [name for name in modules if f"{name}.".startswith(f"{group}.")]


def parts_of(modules: Iterable[str]) -> list[str]:
    """Each head, and each child of the encoder. A child that is a list counts as its items."""
    return list(dict.fromkeys(match[0] for name in modules if (match := _PART.match(name))))


def marked_groups(marked: Collection[str], modules: Collection[str]) -> list[str]:
    """The largest groups of several modules that are all marked, each under its longest name."""
    groups: list[str] = []
    inside = {group: members(group, modules) for group in _ancestors(marked)}
    for group in sorted(inside, key=lambda each: (-len(inside[each]), -len(each), each)):
        is_new = not any(inside[group][0] in inside[larger] for larger in groups)
        if len(inside[group]) > 1 and is_new and all(name in marked for name in inside[group]):
            groups.append(group)
    return groups


def _ancestors(names: Iterable[str]) -> set[str]:
    return {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
