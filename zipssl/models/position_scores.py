"""Attention's scores for relative positions: each query against the encoding of each key's offset from it."""

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.models.autograd import AutogradContext


def scores_by_key(by_offset: Tensor, num_keys: int) -> Tensor:
    """(B, H, T, offsets) -> (B, H, T, keys). The first offset is that of the first key from the last query."""
    queries, keys = (torch.arange(count, device=by_offset.device) for count in (by_offset.shape[2], num_keys))
    offset_index = keys - queries[:, None] + (by_offset.shape[2] - 1)
    return by_offset.gather(3, offset_index.expand(*by_offset.shape[:3], -1))


class PositionScores(torch.autograd.Function):
    """The position heads have size 4. Written as a sum, their scores fuse into the softmax with no T x 2T tensor.

    `keys` are (size, H, 2T offsets). Autograd's own gradient of them would add in no fixed order on a GPU.
    """

    @staticmethod
    def forward(ctx: AutogradContext, queries: Tensor, keys: Tensor, is_ignored: Tensor | None) -> Tensor:
        num_frames = queries.shape[2]
        keys = keys.as_strided((*keys.shape[:2], num_frames, num_frames), (*keys.stride()[:2], 1, 1))
        flags = [] if is_ignored is None else [is_ignored]
        keys = _unless_ignored(keys.flip(2), *flags)  # (size, H, queries, keys)
        ctx.save_for_backward(queries, keys, *flags)
        terms = [query[..., None] * key for query, key in zip(queries.unbind(3), keys, strict=True)]
        return sum(terms[1:], start=terms[0])

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        queries, keys, *flags = ctx.saved_tensors
        queries_grad = torch.stack([(grad * key).sum(3) for key in keys], dim=3)
        pairs_grad = (grad[:, :, None] * queries.mT[..., None]).sum(0)
        # Pad the rows and view them one element shorter: each shifts by one more place, which aligns the offsets.
        num_frames = grad.shape[2]
        rows = functional.pad(pairs_grad.flip(2), (0, num_frames + 1)).flatten(2)[..., : 2 * num_frames**2]
        keys_grad = _unless_ignored(rows.unflatten(2, (num_frames, 2 * num_frames)).sum(2), *flags)
        return queries_grad, keys_grad.transpose(0, 1), None


def _unless_ignored(x: Tensor, is_ignored: Tensor | None = None) -> Tensor:
    return x if is_ignored is None else x.masked_fill(is_ignored[0], 0.0)
