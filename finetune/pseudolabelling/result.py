"""What `zipssl pseudolabel` reports."""

import shlex
from typing import TypedDict

from zipssl.messages import format_count, format_duration


class Amount(TypedDict):
    cuts: int
    hours: float


class PseudolabelResult(TypedDict):
    manifest_dir: str
    teacher: str
    kept: Amount
    dropped: dict[str, Amount]  # by reason
    mean_confidence: float | None  # of what was kept
    characters_per_second: float  # of all that the teacher heard
    transcribed_characters_per_second: float | None
    collapsed: bool  # the teacher writes far too little
    shards_transcribed: int  # by this command


def describe(result: PseudolabelResult) -> str:
    real_rate = result["transcribed_characters_per_second"]
    lines = [
        f"kept {_amount(result['kept'])}, model-labelled by {result['teacher']}",
        *(
            f"dropped {_amount(each)}: {why.replace('_', ' ')}"
            for why, each in result["dropped"].items()
            if each["cuts"]
        ),
        f"the teacher writes {result['characters_per_second']:.1f} characters a second"
        + (f", and the real transcripts have {real_rate:.1f}" if real_rate else ""),
    ]
    if not result["kept"]["cuts"]:
        return "\n".join([*lines, "there is nothing to train on; loosen the filters, or use another teacher"])
    if not result["collapsed"]:
        corpus = f"--corpus pseudo={shlex.quote(result['manifest_dir'])}"
        lines.append(f"to train on them, give `zipssl finetune` your --init, your --manifest-dir and {corpus}")
    return "\n".join(lines)


def _amount(amount: Amount) -> str:
    return f"{format_count(amount['cuts'], 'cut')} ({format_duration(amount['hours'] * 3600)})"
