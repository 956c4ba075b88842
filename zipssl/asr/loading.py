"""Read a fine-tuned checkpoint, alone or averaged with those before it."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from zipssl.asr.model import AsrModel
from zipssl.asr.record import AsrRecord
from zipssl.checkpoint import Checkpoint, load_checkpoint
from zipssl.errors import UserError
from zipssl.messages import format_count, say
from zipssl.models.pretrained import read_encoder
from zipssl.train.checkpointing import ExpDir


@dataclass(frozen=True)
class SavedModel:
    path: Path
    model: AsrModel  # on the CPU, in eval mode
    record: AsrRecord


def load_model(name: Path, avg: int = 1) -> SavedModel:
    if avg < 1:
        raise UserError(f"{avg} checkpoints cannot be averaged.", "Give 1 or more.")
    saved = read_encoder(name)
    path, checkpoint = saved.path, saved.checkpoint
    if checkpoint is None or checkpoint.stage != "finetune":
        raise UserError(
            f"{path} was not fine-tuned by zipssl, so it has no head and tokens to recognise speech with.",
            f"Run `python -m finetune.train --init {name}`, and give the finetune.pt that it writes.",
        )
    weights = checkpoint.model if avg == 1 else _averaged(path, checkpoint, avg)
    try:
        record = AsrRecord.from_dict(checkpoint.task)
        model = AsrModel(saved.config, record.heads, record.tokenizer.vocab_size)
        model.load_state_dict(weights)
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(
            f"{path} does not hold the model that it describes ({' '.join(str(error).split())[:200]}).",
            "Use the file as fine-tuning wrote it, with the version of zipssl that wrote it.",
        ) from error
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise UserError(f"{path} holds weights that are NaN or infinite.", "Use an earlier checkpoint.")
    return SavedModel(path, model.eval().requires_grad_(False), record)


def _averaged(path: Path, last: Checkpoint, count: int) -> dict[str, Tensor]:
    """The mean of the weights in `last` and in the checkpoints just before it, which are read one at a time."""
    folder = ExpDir.containing(path, "finetune")
    updates = [update for update in folder.saved_updates() if update < last.update][1 - count :]
    if len(updates) < count - 1:
        raise UserError(
            f"--avg {count} needs {format_count(count - 1, 'checkpoint')} from before update {last.update}, "
            f"and the run in {folder.path} has {len(updates)}.",
            f"Give --avg {len(updates) + 1} or less, or save and keep more checkpoints when fine-tuning.",
        )
    sums = {key: tensor.double() for key, tensor in last.model.items()}
    shapes = {key: tensor.shape for key, tensor in last.model.items()}
    for update in updates:
        earlier = load_checkpoint(folder.checkpoint_path(update))
        is_same_kind = earlier.encoder == last.encoder and earlier.task.get("tokenizer") == last.task.get("tokenizer")
        if not is_same_kind or {key: tensor.shape for key, tensor in earlier.model.items()} != shapes:
            raise UserError(
                f"{folder.checkpoint_path(update)} is of another model than {path}, so they cannot be averaged.",
                "Keep each run in a folder of its own, or leave out --avg.",
            )
        sums = {key: total + earlier.model[key] for key, total in sums.items()}
    say(f"Averaging the weights of updates {', '.join(map(str, [*updates, last.update]))}")
    return {key: (total / count).to(last.model[key].dtype) for key, total in sums.items()}
