"""Files of earlier format versions, converted as they are read. The files themselves are left as they are."""

import re
from collections.abc import Mapping
from typing import TypedDict, cast

# Version 1 held the identity of a run as English phrases.
_V1_IDENTITY = {
    "labels": r"(?P<label_classes>\d+) classes at (?P<label_rate_hz>\d+) Hz from codebook (?P<codebook>\S+)",
    "tokens": r"(?P<token_count>\d+) with checksum (?P<tokens>\w+)",
    "transcripts": r"checksum (?P<transcripts>\w+)",
}
_V1_NUMBERS = ("label_classes", "label_rate_hz", "token_count")


class _TrainingV1(TypedDict):
    identity: dict[str, object]
    state: dict[str, object]
    preset: dict[str, object]
    learner: dict[str, object]


def checkpoint_from_version_1(content: Mapping[str, object]) -> dict[str, object]:
    converted = {**content, "encoder": {"family": "zipformer", **_table(content["encoder"])}}
    # --compile was 0 by default, and its default now follows the device. A resume must not report that as a change.
    settings = _table(content.get("settings", {}))
    converted["settings"] = {name: value for name, value in settings.items() if name != "compile" or value}
    if training := content.get("training"):
        converted["training"] = _training_from_version_1(cast(_TrainingV1, training))
    return converted


def _training_from_version_1(training: _TrainingV1) -> dict[str, object]:
    state, learner = training["state"], training["learner"]
    state = _renamed(state, health="monitor", loss_scale="scaler", landmarks="rollback_points", recoveries="rollbacks")
    return {
        "identity": _identity_from_version_1(training["identity"]),
        "progress": state | {"schedule": _renamed(_table(state["schedule"]), hold_s="freeze_s")},
        "preset": _renamed(training["preset"], corruption="augment"),
        "optimizer": learner["optimizer"],
        "optimizer_states": learner["optimizers"],
        "average": learner["average"],
    }


def _identity_from_version_1(saved: Mapping[str, object]) -> dict[str, object]:
    flags = {name[2:].replace("-", "_"): value for name, value in saved.items() if name.startswith("--")}
    data = {"cuts": saved["cuts"], "cuts_in_use": saved["cuts in use"]}
    for name, pattern in _V1_IDENTITY.items():
        if name in saved:
            if not (found := re.fullmatch(pattern, str(saved[name]))):
                raise ValueError(f"cannot read {saved[name]!r}")
            data |= {key: int(text) if key in _V1_NUMBERS else text for key, text in found.groupdict().items()}
    init = flags.pop("init")
    checksum = str(init).removeprefix("the file with checksum ") if init else None
    return {"flags": flags, "data": data, "init_checksum": checksum}


def _table(value: object) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise TypeError(f"expected a dictionary, and found {type(value).__name__}")
    return value


def _renamed(values: Mapping[str, object], **new_names: str) -> dict[str, object]:
    return {new_names.get(name, name): value for name, value in values.items()}
