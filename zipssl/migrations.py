"""Files of earlier format versions, converted as they are read. The files themselves are left as they are."""

import re
from typing import Any

# Version 1 held the identity of a run as English phrases.
_V1_IDENTITY = {
    "labels": r"(?P<label_classes>\d+) classes at (?P<label_rate_hz>\d+) Hz from codebook (?P<codebook>\S+)",
    "tokens": r"(?P<token_count>\d+) with checksum (?P<tokens>\w+)",
    "transcripts": r"checksum (?P<transcripts>\w+)",
}
_V1_NUMBERS = ("label_classes", "label_rate_hz", "token_count")


def checkpoint_from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    content = content | {"encoder": {"family": "zipformer", **content["encoder"]}}
    if training := content.get("training"):
        state, learner = training["state"], training["learner"]
        state = _renamed(
            state, health="monitor", loss_scale="scaler", landmarks="rollback_points", recoveries="rollbacks"
        )
        content["training"] = {
            "identity": _identity_from_version_1(training["identity"]),
            "progress": state | {"schedule": _renamed(state["schedule"], hold_s="freeze_s")},
            "preset": _renamed(training["preset"], corruption="augment"),
            "optimizer": learner["optimizer"],
            "optimizer_states": learner["optimizers"],
            "average": learner["average"],
        }
    return content


def _identity_from_version_1(saved: dict[str, Any]) -> dict[str, object]:
    flags = {name[2:].replace("-", "_"): value for name, value in saved.items() if name.startswith("--")}
    data = {"cuts": saved["cuts"], "cuts_in_use": saved["cuts in use"]}
    for name, pattern in _V1_IDENTITY.items():
        if name in saved:
            if not (found := re.fullmatch(pattern, saved[name])):
                raise ValueError(f"cannot read {saved[name]!r}")
            data |= {key: int(text) if key in _V1_NUMBERS else text for key, text in found.groupdict().items()}
    init = flags.pop("init")
    return {"flags": flags, "data": data, "init_checksum": init and init.removeprefix("the file with checksum ")}


def _renamed(values: dict[str, Any], **new_names: str) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in values.items()}
