"""Read a fine-tuned checkpoint, ours or icefall's, alone or averaged with those before it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from zipssl import hub, published
from zipssl.asr import icefall
from zipssl.asr.config import IcefallSettings
from zipssl.asr.model import AsrModel
from zipssl.asr.record import AsrRecord
from zipssl.checkpoint import Checkpoint, load_checkpoint
from zipssl.config import flag
from zipssl.errors import UserError
from zipssl.messages import format_count, say
from zipssl.models.pretrained import SavedEncoder, foreign_encoder, read_encoder
from zipssl.models.registry import config_from_dict
from zipssl.train.checkpointing import ExpDir

_RESULTS_DIR = Path("exp/decode")


@dataclass(frozen=True)
class SavedModel:
    path: Path
    model: AsrModel  # on the CPU, in eval mode
    record: AsrRecord
    hub_name: str | None = None  # if `path` is a copy from the hub

    @property
    def name(self) -> str:
        return self.hub_name or str(self.path)

    @property
    def results_dir(self) -> Path:
        """Where its scores go by default: beside it, but not into the hub's cache or a folder that may be uploaded."""
        if self.hub_name:
            return Path(_RESULTS_DIR, *Path(self.hub_name).parts[1:-1])
        is_published = self.path.name == published.WEIGHTS_NAME
        return _RESULTS_DIR / self.path.absolute().parent.name if is_published else self.path.parent

    @cached_property
    def weights_checksum(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.model.state_dict().items()):
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]


def load_model(name: Path, avg: int = 1, foreign: IcefallSettings | None = None) -> SavedModel:
    foreign = foreign or IcefallSettings()
    return model_of(read_encoder(name, foreign.num_heads), avg, foreign)


def model_of(saved: SavedEncoder, avg: int, foreign: IcefallSettings) -> SavedModel:
    if avg < 1:
        raise UserError(f"{avg} checkpoints cannot be averaged.", "Give 1 or more.")
    if saved.toolkit == "icefall":
        saved, avg = _from_icefall(saved, avg, foreign), 1
    elif given := [setting for setting, value in vars(foreign).items() if value]:
        raise UserError(f"{flag(given[0])} describes a checkpoint of icefall, and {saved.name} is not one.", "Drop it.")
    path, checkpoint = saved.path, saved.checkpoint
    if checkpoint is None or checkpoint.stage != "finetune":
        raise UserError(
            f"{saved.name} was not fine-tuned by zipssl, so it has no head and tokens to recognise speech with.",
            f"Run `python -m finetune.train --init {saved.name}`, and give the finetune.pt that it writes.",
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
    hub_name = saved.name if hub.is_hub(saved.source) else None
    return SavedModel(path, model.eval().requires_grad_(False), record, hub_name)


def _from_icefall(saved: SavedEncoder, avg: int, given: IcefallSettings) -> SavedEncoder:
    if given.lang_dir:
        tokenizer = icefall.read_tokens(saved, given.lang_dir)
    else:
        tokenizer, path = icefall.find_tokens(saved)
        say(f"The tokens are taken from {hub.address(path)}")
    if avg > 1:
        saved = foreign_encoder(
            {**saved.flags, "model": icefall.averaged_weights(saved, avg)}, saved.path, saved.source
        )
    return icefall.with_heads(saved, tokenizer, given.attention_decoder_num_heads)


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
        # Not the saved dictionaries: a run that a later release resumed has more keys in its later checkpoints.
        kinds = [(config_from_dict(each.encoder).identity(), each.task.get("tokenizer")) for each in (earlier, last)]
        if kinds[0] != kinds[1] or {key: tensor.shape for key, tensor in earlier.model.items()} != shapes:
            raise UserError(
                f"{folder.checkpoint_path(update)} is of another model than {path}, so they cannot be averaged.",
                "Keep each run in a folder of its own, or leave out --avg.",
            )
        sums = {key: total + earlier.model[key] for key, total in sums.items()}
    say(f"Averaging the weights of updates {', '.join(map(str, [*updates, last.update]))}")
    return {key: (total / count).to(last.model[key].dtype) for key, total in sums.items()}
