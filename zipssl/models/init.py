"""The first weights of a new run, from the checkpoint that `--init` names."""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor, nn

from zipssl.errors import UserError
from zipssl.messages import format_count, say
from zipssl.models.encoder import EncoderModel
from zipssl.models.pretrained import SavedEncoder


def init_from_checkpoint(model: EncoderModel, init: SavedEncoder, keep_heads: bool) -> None:
    encoder_state = model.encoder.converted_state(init.state)
    state = {f"encoder.{name}": tensor for name, tensor in encoder_state.items()} | (
        init.head_state if keep_heads else {}
    )
    if bad := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
        raise UserError(f"{init.path} holds NaN or infinity in {bad[0]}", "Give --init an earlier checkpoint")
    loaded, new = load_matching_weights(model, state)
    say(f"from {init.path}: loaded {_summary(loaded, 2)}; new: {_summary(new, 3)}")


def load_matching_weights(module: nn.Module, state: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
    """Copy in each tensor whose name and shape match. Return the module's names that were loaded, and the others."""
    own = module.state_dict()
    matching = {name: state[name] for name in own if name in state and state[name].shape == own[name].shape}
    module.load_state_dict(matching, strict=False)
    return list(matching), [name for name in own if name not in matching]


def _summary(names: list[str], depth: int) -> str:
    counts = Counter(".".join(name.split(".")[:depth]) for name in names)
    parts = ", ".join(name if count == 1 else f"{name}.* ({count})" for name, count in counts.items())
    return f"{format_count(len(names), 'tensor')}: {parts}" if names else "none"
