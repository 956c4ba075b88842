"""A command's flags and `--json` keys, in the form in which a release's folder stores them."""

import re


def flags_in(help_text):
    """Each flag or alias that `--help` lists, with its value as shown there, such as `N` or `auto|cpu|cuda`."""
    entries = re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE)
    flags = {}
    for entry in entries:
        words = [word.removesuffix(",") for word in entry.split()]
        value = next((word.strip("[]") for word in words if not word.startswith("-")), "")
        flags |= {word: value for word in words if word.startswith("-")}
    return flags


def missing_flags(stored, offered):
    """A flag may gain choices, and the placeholder for a free value, in capitals, may change."""
    missing = [flag for flag in stored if flag not in offered]
    for flag in stored.keys() & offered.keys():
        choices = [choice for choice in stored[flag].split("|") if choice == choice.lower()]
        missing += [f"{flag} {choice}" for choice in choices if choice not in offered[flag].split("|")]
    return sorted(missing)


def keys_in(value, path=""):
    """Each path in a JSON value, such as `.files[].text`, with the type that it holds. Nulls have any type."""
    kind = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
    keys = {path: kind.get(type(value))}
    if isinstance(value, dict):
        for name, item in value.items():
            keys |= keys_in(item, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            keys |= {name: found or keys.get(name) for name, found in keys_in(item, f"{path}[]").items()}
    return keys


def missing_keys(stored, offered):
    """The items of an array that is now empty cannot be checked."""
    empty = tuple(f"{path}[]" for path, kind in offered.items() if kind == "array" and f"{path}[]" not in offered)
    return [
        path
        for path, kind in stored.items()
        if not path.startswith(empty) and (path not in offered or kind not in (None, offered[path]))
    ]
