"""Frozen, typed dataclasses as command-line flags and TOML files."""

import argparse
import dataclasses
import difflib
import json
import math
import os
import tomllib
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, Union, cast, get_args, get_origin, get_type_hints  # noqa: TID251

from zipssl.errors import UserError
from zipssl.urls import UrlPath, as_path, without_secrets

T = TypeVar("T")
Hint = Any  # a type annotation as a value, which Python has no type for
Field = dataclasses.Field[object]

CONFIGS_DIR = Path(__file__).with_name("configs")
REQUIRED: Any = dataclasses.MISSING  # a default that type-checks as any type
_BOOLEANS = dict.fromkeys(["1", "true", "t", "yes", "y", "on"], True)
_BOOLEANS |= dict.fromkeys(["0", "false", "f", "no", "n", "off"], False)
_KINDS = {bool: "0 or 1", int: "a whole number", float: "a number", str: "text", Path: "a path"}
_METAVARS = {bool: "0|1", int: "N", float: "X", str: "TEXT", Path: "PATH"}


def option(
    default: T,
    help: str,
    group: str = "common",
    positional: bool = False,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    aliases: Sequence[str] = (),
    alternative_to: str | None = None,
    repeatable: bool = False,
) -> T:
    """A dataclass field that is also a flag. The bounds apply to numbers, and to each number of a list.

    `alternative_to` names a setting for the same thing. Either one, as a flag, overrides the other in a file.
    A `repeatable` tuple takes one item from each use of its flag, so that an item may hold a comma.
    """
    metadata = {
        "help": help,
        "group": group,
        "positional": positional,
        "aliases": aliases,
        "alternative": alternative_to,
        "repeatable": repeatable,
    }
    metadata |= {"at_least": at_least, "above": above, "at_most": at_most}
    return dataclasses.field(default=default, metadata=metadata, kw_only=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_names(cls: type) -> set[str]:
    return {flag(field.name) for field, _ in _leaves(cls)}


def flatten(settings: object) -> dict[str, object]:
    """Every setting by name, those of nested dataclasses included."""
    values: dict[str, object] = {}
    for name, value in vars(settings).items():
        values |= flatten(value) if dataclasses.is_dataclass(value) else {name: value}
    return values


def parse(
    cls: type[T], argv: Sequence[str], prog: str, ignored_flags: Mapping[str, str], base: Mapping[str, object] = {}
) -> tuple[T, bool, list[str]]:
    """The settings, whether `--json` was given, and the ignored flags that were.

    Flags override `--config`, which overrides `base`.
    """
    leaves = {field.name: (field, hint) for field, hint in _leaves(cls)}
    parser = _build_parser(cls, prog, ignored_flags)
    namespace, unknown = parser.parse_known_intermixed_args(_unambiguous(argv, leaves))
    known = [*(name for name, (field, _) in leaves.items() if not field.metadata["positional"]), "config", "json"]
    if unknown:
        raise _unknown(next((word for word in unknown if word.startswith("--")), unknown[0]), known, prog)
    given = {name: raw for name, raw in vars(namespace).items() if raw not in (None, [])}
    as_json = given.pop("json", False)
    from_file = _read_toml(_find_config(given.pop("config"))) if "config" in given else {}
    pairs = [{name, other} for name, (field, _) in leaves.items() if (other := field.metadata["alternative"])]
    for weaker in (from_file, base):
        overridden = {name for pair in pairs if pair & given.keys() for name in pair}
        given = {name: value for name, value in weaker.items() if name not in overridden} | given
    ignored = [name for name in given if name not in leaves]
    for name in ignored:
        if flag(name) not in ignored_flags:
            raise _unknown(flag(name), known, prog)
    values = {name: _checked(given[name], *leaves[name]) for name in given if name in leaves}
    for name, (field, _) in leaves.items():
        if field.default is REQUIRED and name not in values:
            raise UserError(f"{_label(field)} is missing ({field.metadata['help']})", f"See `{prog} --help`")
    return unflatten(cls, values), as_json, [flag(name) for name in ignored]


def unflatten(cls: type[T], values: Mapping[str, object]) -> T:
    """The inverse of `flatten`. Values that `cls` has no field for are ignored."""
    arguments = {}
    for name, hint in get_type_hints(cls).items():
        if dataclasses.is_dataclass(hint):
            arguments[name] = unflatten(cast(type[object], hint), values)
        elif name in values:
            arguments[name] = values[name]
    return cls(**arguments)


def from_dict(cls: type[T], values: Mapping[str, object]) -> T:
    """The inverse of `dataclasses.asdict`, also after JSON has made lists of tuples. A wrong key raises TypeError."""
    hints = get_type_hints(cls)

    def restore(value: object, hint: Hint) -> object:
        for kind in _alternatives(hint):
            if dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
                return from_dict(cast(type[object], kind), value)
        return tuple(value) if isinstance(value, list) and _is_list(hint) else value

    return cls(**{name: restore(value, hints.get(name)) for name, value in values.items()})


def _leaves(cls: type) -> Iterator[tuple[Field, Hint]]:
    hints = get_type_hints(cls)
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from _leaves(hints[field.name])
        else:
            yield field, hints[field.name]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message, f"See `{self.prog} --help`")


def _build_parser(cls: type, prog: str, ignored_flags: Mapping[str, str]) -> _Parser:
    leaves = list(_leaves(cls))
    operands = "".join(
        f" {_label(field)}{'...' * _is_list(hint)}" for field, hint in leaves if field.metadata["positional"]
    )
    parser = _Parser(prog, f"%(prog)s [flags]{operands}", cls.__doc__, allow_abbrev=False, add_help=False)
    groups = {"common": parser.add_argument_group("common")}
    for field, hint in leaves:
        title = field.metadata["group"]
        group = groups[title] if title in groups else groups.setdefault(title, parser.add_argument_group(title))
        text = (field.metadata["help"] + _default_note(field.default)).replace("%", "%%")
        if field.metadata["positional"]:
            group.add_argument(field.name, nargs="*" if _is_list(hint) else "?", metavar=_label(field), help=text)
        elif field.metadata["repeatable"]:
            group.add_argument(flag(field.name), action="append", metavar=_metavar(get_args(hint)[0]), help=text)
        else:
            action = group.add_argument(flag(field.name), *field.metadata["aliases"], metavar=_metavar(hint), help=text)
            if bool in _alternatives(hint):
                action.nargs, action.const = "?", "1"
    groups["common"].add_argument("--config", metavar="FILE", help="a TOML file or a bundled recipe's name; flags win")
    groups["common"].add_argument("--json", action="store_true", help="print the result as one JSON object")
    groups["common"].add_argument("-h", "--help", action="help", help="show this text")
    for name in ignored_flags:
        parser.add_argument(name, nargs="?", const="1", help=argparse.SUPPRESS)
    return parser


def _unambiguous(argv: Sequence[str], leaves: Mapping[str, tuple[Field, Hint]]) -> list[str]:
    """Dashes in the flags' names, and `--flag=value` wherever argparse would mistake the next word."""
    kinds = {flag(name): _alternatives(hint) for name, (_, hint) in leaves.items()}
    has_operands = any(field.metadata["positional"] for field, _ in leaves.values())
    words, rest = [], list(argv)
    while rest:
        word = rest.pop(0)
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            word = name.replace("_", "-") + equals + value
        if rest and word in kinds:
            if str in kinds[word] and rest[0] not in (*kinds, "--json", "--config", "--help"):
                word += f"={rest.pop(0)}"
            elif bool in kinds[word] and has_operands and rest[0].lower() not in _BOOLEANS and os.path.exists(rest[0]):
                word += "=1"
        words.append(word)
    return words


def _unknown(word: str, known: Sequence[str], prog: str) -> UserError:
    if not word.startswith("-"):
        return UserError(f"unexpected argument {word!r}", f"See `{prog} --help`")
    name = word.partition("=")[0]
    nearest = difflib.get_close_matches(name, [flag(each) for each in known], n=1, cutoff=0.6)
    return UserError(f"unknown flag {name}", f"Did you mean {nearest[0]}?" if nearest else f"See `{prog} --help`")


def _find_config(name: str) -> Path:
    path, bundled = Path(name).expanduser(), {each.stem: each for each in sorted(CONFIGS_DIR.glob("*.toml"))}
    if path.is_file():
        return path
    if name.removesuffix(".toml") in bundled:
        return bundled[name.removesuffix(".toml")]
    if not path.exists():
        raise UserError(
            f"cannot read {name}: there is no such file", f"Give a TOML file, or one of {', '.join(bundled)}"
        )
    return path


def _read_toml(path: Path) -> dict[str, object]:
    try:
        raw = path.read_bytes()
        table = tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"cannot read {path}: {error}", "Give a TOML file of `flag-name = value` lines") from error
    # Tables only group settings for the reader.
    sections = [value if isinstance(value, dict) else {key: value} for key, value in table.items()]
    return {key.replace("-", "_"): value for section in sections for key, value in section.items()}


def _checked(raw: object, field: Field, hint: Hint) -> object:
    if field.metadata["repeatable"] and isinstance(raw, str):
        raw = [raw]
    try:
        value = _convert(raw, hint)
    except ValueError:
        raise UserError(f"{_label(field)} cannot be {raw!r}", f"Give {_expected(hint)}") from None
    if isinstance(value, UrlPath):  # Only lists of sources take URLs.
        cause = f"{_label(field)} cannot be the URL {without_secrets(str(value))}"
        raise UserError(cause, "Give a local path. `zipssl prepare URL` writes local cuts for a corpus in a bucket")
    limits = {"at_least": float.__ge__, "above": float.__gt__, "at_most": float.__le__}
    for number in value if isinstance(value, tuple) else [value]:
        for name, holds in limits.items():
            limit = field.metadata[name]
            if limit is not None and isinstance(number, int | float) and not holds(float(number), float(limit)):
                raise UserError(f"{_label(field)} cannot be {raw}", f"It must be {name.replace('_', ' ')} {limit:g}")
    return value


def _convert(raw: object, hint: Hint) -> object:
    for kind in _alternatives(hint):
        try:
            return _convert_to(raw, kind)
        except (ValueError, KeyError):
            continue
    raise ValueError(raw)


def _convert_to(raw: object, kind: Hint) -> object:
    if get_origin(kind) is tuple:
        parts = raw if isinstance(raw, list | tuple) else str(raw).split(",")
        return tuple(_convert(part, get_args(kind)[0]) for part in parts)
    if isinstance(raw, list | tuple | dict):
        raise ValueError(raw)
    text = str(raw)
    if get_origin(kind) is Literal:
        return {str(choice): choice for choice in get_args(kind)}[text]
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is Path:
        return as_path(text)
    if kind in (int, float):
        number = float(text)
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            raise ValueError(raw)
        return int(text) if kind is int and text.isdigit() else kind(number)
    return text


def _alternatives(hint: Hint) -> list[Hint]:
    kinds = get_args(hint) if get_origin(hint) in (Union, types.UnionType) else [hint]
    return [kind for kind in kinds if kind is not type(None)]


def _is_list(hint: Hint) -> bool:
    return any(get_origin(kind) is tuple for kind in _alternatives(hint))


def _spell(hint: Hint, names: Mapping[type, str], separator: str, list_form: str) -> str:
    words: list[str] = []
    for kind in _alternatives(hint):
        if get_origin(kind) is Literal:
            words += map(str, get_args(kind))
        elif get_origin(kind) is tuple:
            words.append(list_form.format(_spell(get_args(kind)[0], names, separator, list_form)))
        else:
            words.append(names[kind])
    return separator.join(words)


def _expected(hint: Hint) -> str:
    return _spell(hint, _KINDS, " or ", "a list with commas, each {}")


def _metavar(hint: Hint) -> str:
    return _spell(hint, _METAVARS, "|", "{},...")


def _label(field: Field) -> str:
    return field.name.upper() if field.metadata["positional"] else flag(field.name)


def _default_note(default: object) -> str:
    if default is REQUIRED or default in (None, (), ""):
        return ""
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    return f" (default: {int(shown) if isinstance(shown, bool) else shown})"
