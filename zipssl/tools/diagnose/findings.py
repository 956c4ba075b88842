"""What the statistics mean, in plain words. A problem calls for action, and a note does not."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from zipssl.messages import format_count, format_examples
from zipssl.tools.diagnose.compare import Comparison
from zipssl.tools.diagnose.diagnosis import ODD_FACTOR, Diagnosis, ModuleStats
from zipssl.tools.diagnose.groups import parts_of
from zipssl.train.divergence import NOT_LEARNING

_ALARMING_FACTOR = 30.0
_FP16_MAX = 65504.0
_COLLAPSED_BELOW = 0.01
_LEARNS_BY_UPDATE = 5000  # the end of the published warm-up
_MAX_NAMED = 3
_GO_BACK = "Go back to an earlier checkpoint"


@dataclass(frozen=True)
class Finding:
    level: Literal["problem", "note"]
    module: str | None
    text: str


def findings_of(diagnosis: Diagnosis) -> list[Finding]:
    findings = [*_non_finite_weights(diagnosis), *_sizes(diagnosis), *_activations(diagnosis), *_learning(diagnosis)]
    verdict = Finding("note", None, "No fault was found: every value is finite, and no module has a harmful size.")
    return _problems_first([*_caveats(diagnosis), *[verdict] * is_healthy(findings), *findings])


def is_healthy(findings: Sequence[Finding]) -> bool:
    return all(finding.level != "problem" for finding in findings)


def findings_of_pair(comparison: Comparison) -> list[Finding]:
    findings = [
        replace(finding, text=f"In {diagnosis.inspected.path}: {finding.text}")
        for diagnosis in (comparison.first, comparison.other)
        for finding in findings_of(diagnosis)
        if finding.level == "problem" or finding in _caveats(diagnosis)
    ]
    verdict = Finding("note", None, "No fault was found in either checkpoint.")
    return _problems_first([*findings, *_changes(comparison), *[verdict] * is_healthy(findings)])


def _problems_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.level != "problem")


def _caveats(diagnosis: Diagnosis) -> Iterator[Finding]:
    data = diagnosis.data
    if not data.task:
        text = f"The model ran on {data.source}, because {data.why_stand_in}. The weights' statistics are exact, "
        text += "the gradients and importance only rough, and the loss unknown."
        if diagnosis.inspected.is_user_task:
            text += " Its head was not run, and was checked only for NaN and infinity."
        elif diagnosis.inspected.header:
            text += " To measure the loss, give --manifest-dir, and for a pretrained model --label-dir."
        yield Finding("note", None, text)


def _non_finite_weights(diagnosis: Diagnosis) -> Iterator[Finding]:
    if bad := {name: leaf.weights.non_finite for name, leaf in diagnosis.leaves.items() if leaf.weights.non_finite}:
        text = f"NaN or infinity is in {format_count(sum(bad.values()), 'weight')} of {format_examples(bad, limit=3)}."
        yield Finding("problem", next(iter(bad)), f"{text} The rest was measured with 0 in its place. {_GO_BACK}.")


def _sizes(diagnosis: Diagnosis) -> Iterator[Finding]:
    judged = [(module, _judge_size(diagnosis, module)) for module in diagnosis.suspects if module.weights.count]
    findings = _problems_first([finding for _, finding in judged if finding])
    at_fault = [module for module, finding in judged if finding and finding.level == "problem"]
    if len(at_fault) == 1:
        proof = " So the fault is here." if diagnosis.resizing_helps(at_fault[0]) else ""
        advice = f"{proof} {_GO_BACK}; if training did this, lower --base-lr."
        findings[0] = replace(findings[0], text=findings[0].text + advice)
    elif at_fault:
        cause = f"{len(at_fault)} modules have harmful sizes, as happens when the learning rate is too high."
        yield Finding("problem", at_fault[0].name, f"{cause} {_GO_BACK}, with a lower --base-lr.")
    yield from findings[:_MAX_NAMED]


def _judge_size(diagnosis: Diagnosis, module: ModuleStats) -> Finding | None:
    name, factor, after = module.name, module.size_factor, module.loss_if_resized
    if factor == 0:
        return Finding("problem", name, f"The weights of {name} are all 0.")
    size = f"{factor:,.0f} times" if factor >= 1 else f"1/{1 / factor:,.0f} of"
    text = f"The weights of {name} are {size} the size expected from initialisation and the other layers."
    if diagnosis.resizing_helps(module):
        before = f"{diagnosis.measured.loss:.4g}" if math.isfinite(diagnosis.measured.loss) else "not finite"
        return Finding("problem", name, f"{text} Resizing it alone takes the loss from {before} to {after:.4g}.")
    if math.isnan(factor) or 1 / ODD_FACTOR < factor < ODD_FACTOR:
        return None
    if diagnosis.size_is_needed(module):
        return Finding("note", name, f"{text} The model has learnt to use that: resizing it raises the loss.")
    if factor >= _ALARMING_FACTOR:
        return Finding("problem", name, text)
    return Finding("note", name, f"{text} Compare an earlier checkpoint, to see whether it is still drifting.")


def _activations(diagnosis: Diagnosis) -> Iterator[Finding]:
    measured = diagnosis.measured
    too_large = [name for name, stats in measured.activations.items() if stats.abs_max > _FP16_MAX]
    bad_gradients = [leaf.name for leaf in diagnosis.leaves.values() if leaf.gradients.non_finite]
    if measured.first_non_finite or bad_gradients or not math.isfinite(measured.loss):
        place = f"the gradient of {bad_gradients[-1]}" if bad_gradients and math.isfinite(measured.loss) else "the loss"
        text = f"Even in fp32 the numbers overflow, first in {measured.first_non_finite or place}."
        yield Finding("problem", None, f"{text} {_GO_BACK}.")
    elif too_large:
        text = f"The output of {too_large[0]} reaches {measured.activations[too_large[0]].abs_max:.3g}"
        yield Finding("problem", too_large[0], f"{text}, which fp16 cannot hold. {_GO_BACK}, or use --precision bf16.")
    elif measured.variation < _COLLAPSED_BELOW:
        text = f"The encoder has collapsed: only {measured.variation:.2%} of its output changes from frame to frame."
        yield Finding("problem", None, f"{text} {_GO_BACK}, with a lower --base-lr.")


def _learning(diagnosis: Diagnosis) -> Iterator[Finding]:
    share, update = diagnosis.loss_over_guessing, diagnosis.inspected.update or 0
    if share < NOT_LEARNING:
        yield Finding("note", None, f"It has learnt from the audio: its loss is {share:.0%} of that of guessing.")
    elif math.isfinite(share):
        text = f"At update {update:,} its loss is {share:.3g} times that of guessing. See the training loss in "
        text += "`zipssl report`: if it is far lower, the model has overfitted; "
        text += "if it is not falling, check the targets and lower --base-lr."
        yield Finding("problem" if update >= _LEARNS_BY_UPDATE else "note", None, text)
    if with_gradient := [leaf for leaf in diagnosis.leaves.values() if leaf.importance > 0]:
        top = max(with_gradient, key=lambda leaf: leaf.importance)
        yield Finding("note", top.name, f"The most important single module is {top.name}, with {top.importance:.1%}.")


def _changes(comparison: Comparison) -> Iterator[Finding]:
    name = comparison.ranked[0]
    top, first, other = comparison.changes[name], comparison.first, comparison.other
    unchanged = [leaf for leaf, each in comparison.leaves.items() if each.change == 0]
    if len(unchanged) == len(comparison.leaves):
        yield Finding("note", None, "Every module that the two share has the same weights in both.")
    else:
        how = f"by {top.change:.3g} times its size, against {comparison.median:.3g} for the median module"
        if math.isinf(top.change):
            how = "it holds NaN or infinity in one and not the other"
        elif top.cosine > 0.99 and not 0.5 < top.size_ratio < 2:
            how += f"; it is the same but for a factor of {top.size_ratio:.3g}"
        yield Finding("note", name, f"{name} changed most: {how}.")
        if 2 * len(unchanged) > len(comparison.leaves):
            yield Finding("note", None, f"{len(unchanged)} of the {len(comparison.leaves)} modules are identical.")
    if first.data is other.data and first.data.task:
        losses = f"{first.measured.loss:.4g} in the first and {other.measured.loss:.4g} in the second"
        yield Finding("note", None, f"On the same audio, the loss is {losses}.")
    if comparison.unshared:
        where = format_examples(parts_of(comparison.unshared), limit=3)
        yield Finding("note", None, f"Modules of {where} are in only one, or differ in shape, and are not compared.")
