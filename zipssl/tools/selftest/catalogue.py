"""The checks, in their order. Nothing here imports them, so that a broken library fails only those that need it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from zipssl.errors import UserError
from zipssl.tools.selftest import merging
from zipssl.tools.selftest.outcome import Figures


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # as `module:name` in this package; it takes a Context and `arguments`, and returns figures
    arguments: tuple[str, ...] = ()
    merge: Callable[[list[Figures]], Figures] = merging.first  # makes one set of figures from those of all ranks
    needs: tuple[str, ...] = ("devices",)  # it is skipped if one of these has failed
    compiles: bool = True  # on the GPU path
    # Neighbours with the same name here share a process, and so its compiled code. The others change or measure
    # something that belongs to a whole process.
    process: str = "common"


ALL_REDUCE = "all-reduce"
CHECKS = (
    Check("versions", "machine:versions", merge=merging.same_versions, needs=(), compiles=False),
    Check("scratch", "machine:scratch", needs=(), compiles=False),
    Check("devices", "machine:devices", merge=merging.distinct_devices, needs=(), compiles=False),
    Check("precision", "machine:precision", merge=merging.precisions, compiles=False),
    Check(ALL_REDUCE, "machine:all_reduce", compiles=False),
    *(
        Check(f"agreement-{frontend}-{head}", "agreement:tuned_against_plain", (frontend, head), merging.largest)
        for frontend in ("fbank", "waveform")
        for head in ("pretraining", "ctc", "transducer", "attention")
    ),
    Check("pretrain", "training:loss_falls", ("pretrain",)),
    Check("finetune", "training:loss_falls", ("finetune",)),
    Check("decode", "decoding:every_search", merge=merging.largest, needs=("devices", "finetune")),
    Check("resume-pretrain", "training:resumes_exactly", ("pretrain",), process="deterministic"),
    Check("resume-finetune", "training:resumes_exactly", ("finetune",), process="deterministic"),
    Check("out-of-memory", "memory:recovers", process="limited"),
    Check("speed", "speed:model_and_loader", merge=merging.speeds, process="timed"),
)
FAMILIES = tuple(
    dict.fromkeys(check.name.split("-")[0] if check.arguments else check.name for check in CHECKS),
)


def choose(wanted: Sequence[str], unwanted: Sequence[str]) -> list[Check]:
    chosen = _named(wanted) if wanted else list(CHECKS)
    chosen = [check for check in chosen if check not in _named(unwanted)]
    if not chosen:
        raise UserError("--skip leaves no check to run", "Skip fewer")
    return chosen


def _named(starts: Sequence[str]) -> list[Check]:
    for start in starts:
        if not start or not any(check.name.startswith(start) for check in CHECKS):
            raise UserError(f"there is no check {start!r}", f"Give some of {','.join(FAMILIES)}")
    return [check for check in CHECKS if check.name.startswith(tuple(starts))]
