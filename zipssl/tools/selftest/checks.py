"""The list of checks. They are imported only when they run, so a broken library fails only those that need it."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

from zipssl.errors import UserError
from zipssl.tools.selftest import results


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # as `module:name` in this package; it takes a CheckContext and `arguments`, and returns figures
    arguments: tuple[str, ...] = ()
    merge: Callable[[list[results.Figures]], results.Figures] = itemgetter(0)  # of all ranks' figures
    needs: tuple[str, ...] = ("devices",)  # it is skipped if one of these has failed
    compiles: bool = True  # so that it gets the longer timeout when the layers are compiled
    # Consecutive checks with the same value share a worker and its compiled code. One that changes or measures
    # something process-wide has its own.
    process: str = "common"


ALL_REDUCE = "all-reduce"
CHECKS = (
    Check("versions", "machine:versions", merge=results.same_versions, needs=(), compiles=False),
    Check("scratch", "machine:scratch", needs=(), compiles=False),
    Check("devices", "machine:devices", merge=results.distinct_devices, needs=(), compiles=False),
    Check("precision", "machine:precision", merge=results.all_precisions, compiles=False),
    Check(ALL_REDUCE, "machine:all_reduce", compiles=False),
    *(
        Check(f"agreement-{frontend}-{head}", "training:fast_path_agrees", (frontend, head), results.largest)
        for frontend in ("fbank", "waveform")
        for head in ("pretraining", "ctc", "transducer", "attention")
    ),
    Check("pretrain", "training:loss_falls", ("pretrain",)),
    Check("finetune", "training:loss_falls", ("finetune",)),
    Check("decode", "decoding:every_search", merge=results.largest, needs=("devices", "finetune")),
    Check("resume-pretrain", "training:resumes_exactly", ("pretrain",), process="deterministic"),
    Check("resume-finetune", "training:resumes_exactly", ("finetune",), process="deterministic"),
    Check("out-of-memory", "memory:recovers", process="limited"),
    Check("speed", "speed:model_and_loader", merge=results.slowest_loader, process="timed"),
)
PREFIXES = tuple(dict.fromkeys(check.name.split("-")[0] if check.arguments else check.name for check in CHECKS))


def choose_checks(wanted: tuple[str, ...], unwanted: tuple[str, ...]) -> list[Check]:
    """Both are prefixes of names."""
    for prefix in (*wanted, *unwanted):
        if not prefix or not any(check.name.startswith(prefix) for check in CHECKS):
            raise UserError(f"there is no check {prefix!r}", f"Give some of {','.join(PREFIXES)}")
    chosen = [check for check in CHECKS if check.name.startswith(wanted or "") and not check.name.startswith(unwanted)]
    if not chosen:
        raise UserError("--skip leaves no check to run", "Skip fewer")
    return chosen
