"""Try exported files in sherpa-onnx, beside our own greedy search."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zipssl.asr import scoring
from zipssl.asr.loading import SavedModel
from zipssl.asr.onnx import sherpa
from zipssl.asr.onnx.check import REMEDY
from zipssl.asr.onnx.plan import PRECISIONS, TOKENS_FILE, Bundle
from zipssl.asr.recognizer import DEFAULT_BATCH_S, Recognizer
from zipssl.asr.search.settings import SearchSettings
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.batching import batches
from zipssl.errors import UserError
from zipssl.messages import warn

# Two scores within rounding of each other can change a clip's text. A wrong table or graph changes most of them.
_MOST_DIFFERING = 1 / 3


def try_bundle(
    saved: SavedModel,
    bundle: Bundle,
    folder: Path,
    clips: Callable[[], Iterable[np.ndarray]],
    references: Sequence[str] | None,
) -> dict[str, Any]:
    """By precision: how many clips have our text and, given references, the error rates and the speed."""
    recognizer = Recognizer(saved, SearchSettings(head=bundle.head), "cpu")
    ours, audio_s = [], 0.0
    for batch in batches(enumerate(clips()), DEFAULT_BATCH_S):
        waveforms = [samples for _, samples in batch]
        ours += [saved.tokenizer.decode(best.tokens) for best in recognizer.search(waveforms)]
        audio_s += sum(map(len, waveforms)) / SAMPLE_RATE
    if references and not any(ours):
        warn(f"the {bundle.head} head gives no text on any of these cuts, so equal text proves nothing")
    results: dict[str, Any] = {}
    for precision in PRECISIONS:
        names = {**bundle.files(precision), "tokens": TOKENS_FILE}
        try:
            texts, seconds = sherpa.decode(bundle.loader, {key: folder / name for key, name in names.items()}, clips())
        except RuntimeError as error:
            raise UserError(f"sherpa-onnx fails on the {precision} {bundle.head} export ({error}).", REMEDY) from error
        differing = [pair for pair in zip(texts, ours, strict=True) if _letters(pair[0]) != _letters(pair[1])]
        if precision == "fp32" and len(differing) > _MOST_DIFFERING * len(ours):
            raise UserError(
                f"sherpa-onnx gives other text than the {bundle.head} model on {len(differing)} of {len(ours)} clips, "
                f"such as {differing[0][0][:80]!r} for {differing[0][1][:80]!r}.",
                REMEDY,
            )
        result: dict[str, float] = {"clips": len(ours), "same_text": len(ours) - len(differing)}
        if references:
            scores = scoring.score(references, texts)
            result |= {"wer": scores["wer"], "cer": scores["cer"], "audio_seconds_per_second": audio_s / seconds}
        results[precision] = result
    return results


def _letters(text: str) -> str:
    """Less what sherpa-onnx tidies in its own way: some spaces, two marks, and bytes that are not UTF-8."""
    for dropped in (" ", "\ufffd", "SIL", "</s>"):
        text = text.replace(dropped, "")
    return text
