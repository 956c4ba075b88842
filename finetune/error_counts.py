"""The errors of the greedy search on a batch of dev, from which validation gives WER and CER."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from zipssl.asr.model import AsrModel
from zipssl.asr.scoring import UNITS, count_errors
from zipssl.asr.search import attention
from zipssl.asr.search.ctc import CtcSearch
from zipssl.asr.search.hypothesis import Hypothesis
from zipssl.asr.search.transducer import TransducerSearch
from zipssl.asr.tokens import UNKNOWN, Tokenizer

_RATES = ("wer", "cer")
ERROR_SUMS = tuple(f"{rate}_{part}" for rate in _RATES for part in ("errors", "units"))


def error_sums(
    model: AsrModel, tokenizer: Tokenizer, frames: Tensor, lengths: Tensor, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Zeros in training, which must not wait for the device."""
    if torch.is_grad_enabled():
        return dict.fromkeys(ERROR_SUMS, frames.new_zeros((), dtype=torch.float32))

    def text(tokens: Iterable[int]) -> str:
        return tokenizer.decode(tokens).replace(UNKNOWN, "\ufffd")  # It stands for one character.

    said = [row[:n] for row, n in zip(tensors["tokens"].tolist(), tensors["token_lengths"].tolist(), strict=True)]
    with torch.autocast(frames.device.type, enabled=False):
        heard = _greedy(model, tokenizer, frames.float(), lengths, [2 * len(tokens) for tokens in said])
    pairs = [(text(tokens), text(best.tokens)) for tokens, best in zip(said, heard, strict=True)]
    totals = []
    for rate in _RATES:
        counts = [count_errors(*map(UNITS[rate], pair)) for pair in pairs]
        totals += [sum(sum(each[:3]) for each in counts), sum(each[3] for each in counts)]
    return dict(zip(ERROR_SUMS, frames.new_tensor(totals, dtype=torch.float32), strict=True))


def error_rates(sums: Mapping[str, float]) -> dict[str, float]:
    """In percent. Training has none."""
    return {rate: 100 * sums[f"{rate}_errors"] / units for rate in _RATES if (units := sums.get(f"{rate}_units"))}


def _greedy(
    model: AsrModel, tokenizer: Tokenizer, frames: Tensor, lengths: Tensor, max_tokens: list[int]
) -> list[Hypothesis]:
    """With the head that `decode` takes by default."""
    if not (model.heads.use_transducer or model.heads.use_ctc):
        return attention.greedy_batch(model.attention, frames, lengths.to(frames.device), max_tokens)
    is_ctc = not model.heads.use_transducer
    search = CtcSearch(model.ctc) if is_ctc else TransducerSearch(model.transducer, tokenizer.unknown_id)
    return [state.best() for state in search.search(frames, lengths)]
