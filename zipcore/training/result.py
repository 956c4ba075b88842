"""A training run's figures in words. Nothing here imports torch, so `--help` stays quick."""

from collections.abc import Mapping
from typing import Any

from zipcore.messages import format_duration


def describe_figures(line: Mapping[str, float], prefix: str = "") -> str:
    text = f"loss {line[f'{prefix}loss']:.3f}"
    if f"{prefix}masked_accuracy" in line:
        accuracy, guess = line[f"{prefix}masked_accuracy"], line[f"{prefix}commonest_accuracy"]
        text += f"  masked accuracy {accuracy:.1%} (commonest label {guess:.1%})"
    return text


def describe_result(result: Mapping[str, Any]) -> str:
    if not result["finished"]:
        return f"stopped at update {result['updates']}, and saved {result['checkpoint']}; repeat the command to go on"
    lines = [
        f"finished: {result['updates']:,} updates on {format_duration(result['hours'] * 3600)} of audio, in "
        f"{format_duration(result['training_s'])} ({result['audio_s_per_s']:,.0f} audio s/s)"
    ]
    if result["rollbacks"]:
        lines.append(f"after {result['rollbacks']} rollback(s), the run ended with a rate of {result['base_lr']:.3g}")
    if "valid_loss" in result:
        lines.append(f"validation of the final model: {describe_figures(result, 'valid_')}")
    return "\n".join([*lines, f"the model is {result['checkpoint']}"])
