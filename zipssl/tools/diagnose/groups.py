"""Modules that make up a larger one."""

import re
from collections.abc import Collection, Iterable

_PART = re.compile(r"encoder\.stacks\.\d+|encoder\.\w+|\w+")


def members(group: str, modules: Iterable[str]) -> list[str]:
    return [name for name in modules if f"{name}.".startswith(f"{group}.")]


def parts_of(modules: Iterable[str]) -> list[str]:
    """The front end, each stack, each head, and whatever else is at their level."""
    return list(dict.fromkeys(match[0] for name in modules if (match := _PART.match(name))))


def wholly_marked(marked: Collection[str], modules: Collection[str]) -> list[str]:
    """The largest groups of several modules that are all marked, each under its longest name."""
    ancestors = {name[: dot.start()] for name in marked for dot in re.finditer(r"\.", name)}
    groups: list[str] = []
    inside = {group: members(group, modules) for group in ancestors}
    for group in sorted(ancestors, key=lambda each: (-len(inside[each]), -len(each), each)):
        is_new = not any(inside[group][0] in inside[larger] for larger in groups)
        if len(inside[group]) > 1 and is_new and all(name in marked for name in inside[group]):
            groups.append(group)
    return groups
