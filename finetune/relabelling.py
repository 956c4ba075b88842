"""New tokens for a batch's model-labelled utterances, from the moving average of the model."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from finetune.transcribed import Transcribed
from zipssl.asr.config import HeadSettings
from zipssl.asr.model import AsrModel
from zipssl.asr.record import AsrRecord
from zipssl.asr.tokens import BLANK_ID
from zipssl.errors import UserError

Tensors = Mapping[str, Tensor]
LEAST_MASK_PROB = 0.25  # A student learns only from what it hears worse than its teacher.
_DISTORTIONS = ("noise", "bin_sources", "band_mask")


def check_relabelling(kept: AsrRecord | None, heads: HeadSettings, cuts: Iterable[Transcribed]) -> None:
    if not (kept and kept.heads.use_ctc and heads.use_ctc):
        raise UserError("--relabel needs a trained CTC head to start from", "Give such a --init, and --keep-heads 1")
    if not any(each.corpus.cut(row).model_labelled for each in cuts for row in each.rows.tolist()):
        raise UserError(
            "--relabel finds no model-labelled cut", "Give the output of `zipssl pseudolabel` as a --corpus"
        )


@torch.no_grad()
def relabelled(tensors: Tensors, teacher: AsrModel, make_inputs: Callable[[Tensors], Tensor]) -> Tensors:
    """The teacher hears each utterance at the student's speed, so its text fits, but with no mask or distortion."""
    is_model_labelled = tensors["is_model_labelled"].tolist()
    if not any(is_model_labelled):
        return tensors
    clean = {name: tensor for name, tensor in tensors.items() if name not in _DISTORTIONS}
    encoded = teacher.encoder(make_inputs(clean), tensors["input_lengths"])
    paths, given = teacher.ctc(encoded.frames).argmax(dim=2).cpu(), tensors["tokens"].cpu()
    rows = []
    for row, num_frames in enumerate(teacher.encoder.config.output_lengths(tensors["input_lengths"]).tolist()):
        path = paths[row, :num_frames].unique_consecutive()
        rows.append(path[path != BLANK_ID] if is_model_labelled[row] else given[row, : tensors["token_lengths"][row]])
    lengths = torch.tensor([len(each) for each in rows])
    return {**tensors, "tokens": pad_sequence(rows, batch_first=True), "token_lengths": lengths}
