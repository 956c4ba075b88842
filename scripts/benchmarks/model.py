"""The rows about the model and the optimiser. Each returns samples by key, one for each turn."""

from dataclasses import replace
from functools import partial

import torch
from torch.autograd.profiler_util import FunctionEvent

from scripts.benchmarks import peer, workloads
from scripts.benchmarks.turns import Measured, Side, start_workload, take_turns
from scripts.benchmarks.workloads import Case
from zipssl.data.sampler import REAL_SHARE
from zipssl.models.registry import FAMILIES
from zipssl.optim.scaled_adam import SIZE_PERIOD

Samples = dict[str, list[float]]

_UTTERANCE_SECONDS = (5, 15, 60)
_TINY_RUNS_PER_TURN = 5
_UPDATE_S = 600
_OPERATION_KINDS = {
    "linear": ("mm", "addmm", "addmm_", "_linear_pointwise"),
    "batched_products": ("bmm", "baddbmm_"),
    "softmax": ("_softmax", "_softmax_backward_data"),
    "depthwise": ("mkldnn_convolution", "convolution_backward", "cudnn_convolution", "_conv_depthwise2d"),
    "copies": ("copy_", "cat", "fill_", "zero_"),
    "reductions": ("sum", "min", "linalg_vector_norm"),
    "overhead": (
        *("as_strided", "view", "slice", "select", "permute", "transpose", "t", "mT", "flatten", "unflatten"),
        *("unsqueeze", "expand", "narrow", "reshape", "detach", "to", "_to_copy"),
        *("empty", "empty_strided", "new_empty"),
    ),
}


def encoder(case: Case, turns: int) -> Samples:
    return _against_peer_encoder("encoder", (workloads.our_encoder, case), turns)


def tiny(case: Case, turns: int) -> Samples:
    case = replace(case, model="tiny")
    return _against_peer_encoder("tiny", (workloads.our_encoder, case), turns, _TINY_RUNS_PER_TURN)


def compiled(case: Case, turns: int) -> Samples:
    return _against_peer_encoder("encoder_compiled", (partial(workloads.our_encoder, compiled=True), case), turns)


def plain(case: Case, turns: int) -> Samples:
    return _against_peer_encoder("encoder_plain", (partial(workloads.our_encoder, fast=False), case), turns)


def step(case: Case, turns: int) -> Samples:
    peer.install()
    sides: dict[str, Side] = {
        "step": (workloads.our_step, case),
        "step_waveform": (partial(workloads.our_step, frontend="waveform"), case),
        "baseline": (workloads.baseline_step, case),
    }
    results = take_turns(sides, turns)
    samples = {name: _ratios(results["baseline"], results[name]) for name in ("step", "step_waveform")}
    samples["memory"] = [results["baseline"].saved_mb / results["step"].saved_mb]
    for name, result in results.items():
        samples |= {f"{name}_audio_s_per_s": _speeds(case, result), f"{name}_saved_mb": [result.saved_mb]}
    return samples


def optimizer(case: Case, turns: int) -> Samples:
    peer.install()
    sides: dict[str, Side] = {"ours": (workloads.our_optimizer, case), "peer": (workloads.peer_optimizer, case)}
    ours, theirs = take_turns(sides, turns, SIZE_PERIOD).values()  # Every fourth step also learns the sizes.
    return {"optimizer": _ratios(theirs, ours), "optimizer_s": ours.seconds, "optimizer_peer_s": theirs.seconds}


def zapformer(case: Case, turns: int) -> Samples:
    """Forward and backward, against our Zipformer with as many parameters."""
    results = take_turns({family: _passes(family, case) for family in FAMILIES}, turns)
    speeds = {f"{family}_audio_s_per_s": _speeds(case, result) for family, result in results.items()}
    sizes = {f"{family}_saved_mb": [result.saved_mb] for family, result in results.items()}
    return {"zapformer": _ratios(results["zipformer"], results["zapformer"]), **speeds, **sizes}


def rubik(case: Case, turns: int) -> Samples:
    """The step's share of an update. The passes are timed on less audio, and scaled up to the update's."""
    samples, passes_per_update = {}, _UPDATE_S * REAL_SHARE / case.audio_s
    for family, key in {"zipformer": "rubik", "zapformer": "rubik_zapformer"}.items():
        sides: dict[str, Side] = {key: (partial(workloads.rubik, family=family), case), family: _passes(family, case)}
        steps, passes = take_turns(sides, turns).values()
        samples[key] = [1 / (1 + passes_per_update * ratio) for ratio in _ratios(passes, steps)]
        samples[f"{key}_s"] = steps.seconds
    return samples


def _passes(family: str, case: Case) -> Side:
    return partial(workloads.our_step, family=family, updates=False), case


def lengths(case: Case, turns: int) -> Samples:
    """Our step on the same amount of audio, cut into utterances of different lengths."""
    longest = max(_UTTERANCE_SECONDS)
    audio_s = longest * max(1, round(case.audio_s / longest))
    sides: dict[str, Side] = {
        f"{seconds}s": (workloads.our_step, replace(case, batch_size=audio_s // seconds, seconds=seconds))
        for seconds in _UTTERANCE_SECONDS
    }
    sides[f"{longest}s_checkpointed"] = (partial(workloads.our_step, checkpointing=True), sides[f"{longest}s"][1])
    samples = {}
    for name, result in take_turns(sides, turns).items():
        samples[f"ms_per_audio_s_{name}"] = [1000 * seconds / audio_s for seconds in result.seconds]
        samples[f"saved_mb_per_audio_s_{name}"] = [result.saved_mb / audio_s]
    return samples


def profile(case: Case, turns: int) -> Samples:
    """The percentage of our default step that each kind of operation takes."""
    samples: Samples = {}
    for model in ("base", "tiny"):
        workload = start_workload((workloads.our_step, replace(case, model=model)))
        workload.run(0)
        for turn in range(turns):
            with torch.profiler.profile() as profiler:
                workload.run(1 + turn)
            times = dict.fromkeys([*_OPERATION_KINDS, "elementwise", "optimizer"], 0.0)
            for event in profiler.events() or []:
                times[_kind(event)] += (
                    event.self_cpu_time_total if case.device == "cpu" else event.self_device_time_total
                )
            for kind, time in times.items():
                samples.setdefault(f"percent_{model}_{kind}", []).append(100 * time / sum(times.values()))
    return samples


def _against_peer_encoder(key: str, side: Side, turns: int, runs_per_turn: int = 1) -> Samples:
    peer.install()
    case = side[1]
    ours, theirs = take_turns({key: side, "peer": (workloads.peer_encoder, case)}, turns, runs_per_turn).values()
    return {
        key: _ratios(theirs, ours),
        f"{key}_audio_s_per_s": _speeds(case, ours),
        f"{key}_peer_audio_s_per_s": _speeds(case, theirs),
    }


def _kind(event: FunctionEvent) -> str:
    ancestor: FunctionEvent | None = event
    while ancestor is not None:
        if ancestor.name == "optimizer":
            return "optimizer"
        ancestor = ancestor.cpu_parent
    library, _, operation = event.name.partition("::")
    if event.name.startswith("triton"):
        return "elementwise"
    if library not in ("aten", "mkldnn"):  # Python, and autograd's own work.
        return "overhead"
    return next((kind for kind, operations in _OPERATION_KINDS.items() if operation in operations), "elementwise")


def _ratios(theirs: Measured, ours: Measured) -> list[float]:
    return [their_s / our_s for their_s, our_s in zip(theirs.seconds, ours.seconds, strict=True)]


def _speeds(case: Case, result: Measured) -> list[float]:
    return [case.audio_s / seconds for seconds in result.seconds]
