"""The result of a training command, and its text. This imports no torch, so `--help` is quick."""

from collections.abc import Mapping
from typing import TypedDict

from zipssl.messages import format_count, format_duration


class TrainResult(TypedDict):
    """A finished run also has its validation metrics, as `valid_loss` and so on."""

    finished: bool
    checkpoint: str
    updates: int
    hours: float
    base_lr: float
    rollbacks: int
    path: str  # the encoder's: plain, hand-written or compiled
    training_s: float
    audio_s_per_s: float


def describe_metrics(line: Mapping[str, object], prefix: str = "") -> str:
    text = f"loss {line[f'{prefix}loss']:.3f}"
    if {f"{prefix}masked_accuracy", f"{prefix}commonest_accuracy"} <= line.keys():
        accuracy, guess = line[f"{prefix}masked_accuracy"], line[f"{prefix}commonest_accuracy"]
        text += f"  masked accuracy {accuracy:.1%} (commonest label {guess:.1%})"
    if {f"{prefix}wer", f"{prefix}cer"} <= line.keys():
        text += f"  WER {line[f'{prefix}wer']:.1f}%  CER {line[f'{prefix}cer']:.1f}%"
    return text


def describe_validation(line: Mapping[str, object]) -> str:
    """With a further line for each dev set of a mix."""
    names = [key[len("valid_") : -len("/loss")] for key in line if key.startswith("valid_") and key.endswith("/loss")]
    each = (f"    {name}: {describe_metrics(line, f'valid_{name}/')}" for name in names)
    return "\n".join([describe_metrics(line, "valid_"), *each])


def describe_result(result: TrainResult) -> str:
    if not result["finished"]:
        return f"stopped at update {result['updates']}, and saved {result['checkpoint']}; repeat the command to go on"
    lines = [
        f"finished: {format_count(result['updates'], 'update')} on {format_duration(result['hours'] * 3600)} of audio, "
        f"in {format_duration(result['training_s'])} ({result['audio_s_per_s']:,.0f} audio s/s)"
    ]
    if result["rollbacks"]:
        rollbacks = format_count(result["rollbacks"], "rollback")
        lines.append(f"after {rollbacks}, the run ended with a learning rate of {result['base_lr']:.3g}")
    if "valid_loss" in result:
        lines.append(f"validation of the final model: {describe_validation(result)}")
    return "\n".join([*lines, f"the model is {result['checkpoint']}"])
