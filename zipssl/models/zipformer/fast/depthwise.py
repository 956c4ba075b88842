"""The depthwise convolution of (B, T, D) frames, causal or not, and its backward pass."""

from torch import Tensor
from torch.nn import functional

from zipssl.models import depthwise
from zipssl.models.zipformer.causal import two_sided
from zipssl.models.zipformer.chunks import edge_gains, idle_taps, join_chunks, split_chunks
from zipssl.models.zipformer.fast.tape import ModuleTape

_PLAIN, _CAUSAL, _CHUNKWISE = "depthwise_conv", "depthwise_conv.causal_conv", "depthwise_conv.chunkwise_conv"
_SCALES = "depthwise_conv.chunkwise_conv_scale"


def subtract_depthwise(tape: ModuleTape, x: Tensor, minuend: float) -> Tensor:
    """`minuend - depthwise_conv(x)`, without a pass over the output."""
    parameters, chunks = tape.parameters, tape.frame_info.chunks
    if chunks is None:
        return depthwise.convolve(x, -parameters[f"{_PLAIN}.weight"], minuend - parameters[f"{_PLAIN}.bias"])
    past = depthwise.convolve(x, -two_sided(parameters[f"{_CAUSAL}.weight"]), minuend - parameters[f"{_CAUSAL}.bias"])
    local = depthwise.convolve(_as_rows(tape, x), _chunkwise_taps(tape), parameters[f"{_CHUNKWISE}.bias"])
    local = tape.saved["local"] = _from_rows(local, x)
    return past.addcmul_(local, _gains(tape), value=-1)


def depthwise_backward(tape: ModuleTape, x: Tensor, grad: Tensor) -> Tensor:
    """From the gradient of `depthwise_conv(x)` to that of `x`."""
    parameters, grads, chunks = tape.parameters, tape.grads, tape.frame_info.chunks
    if chunks is None:
        x_grad, grads[f"{_PLAIN}.weight"], grads[f"{_PLAIN}.bias"] = _grads(x, grad, parameters[f"{_PLAIN}.weight"])
        return x_grad
    causal = parameters[f"{_CAUSAL}.weight"]
    x_grad, weight_grad, grads[f"{_CAUSAL}.bias"] = _grads(x, grad, two_sided(causal))
    grads[f"{_CAUSAL}.weight"] = weight_grad[:, :, : causal.shape[2]]

    scales_grad = tape.rows.matrix(chunks.edges).T @ tape.rows.matrix(grad * tape.saved["local"])
    grads[_SCALES] = scales_grad.unflatten(0, (2, -1)).mT
    taps, local_grad = _chunkwise_taps(tape), _gains(tape).mul_(grad)
    rows_grad, taps_grad, grads[f"{_CHUNKWISE}.bias"] = _grads(_as_rows(tape, x), _as_rows(tape, local_grad), taps)
    idle = (parameters[f"{_CHUNKWISE}.weight"].shape[2] - taps.shape[2]) // 2
    grads[f"{_CHUNKWISE}.weight"] = functional.pad(taps_grad, (idle, idle))
    return x_grad.add_(_from_rows(rows_grad, x))


def _chunk_size(tape: ModuleTape) -> int:
    assert tape.frame_info.chunks is not None
    return int(tape.frame_info.chunks.size)


def _as_rows(tape: ModuleTape, x: Tensor) -> Tensor:
    """Each chunk as an utterance of its own."""
    return split_chunks(x, _chunk_size(tape), 1).flatten(0, 1)


def _from_rows(rows: Tensor, like: Tensor) -> Tensor:
    return join_chunks(rows.unflatten(0, (len(like), -1)), like.shape[1], 1)


def _chunkwise_taps(tape: ModuleTape) -> Tensor:
    weight = tape.parameters[f"{_CHUNKWISE}.weight"]
    idle = idle_taps(weight.shape[2], _chunk_size(tape))
    return weight[:, :, idle : weight.shape[2] - idle]


def _gains(tape: ModuleTape) -> Tensor:
    """Computed again in the backward pass, which is cheaper than the memory to keep them."""
    assert tape.frame_info.chunks is not None
    return tape.rows.frames(edge_gains(tape.rows.matrix(tape.frame_info.chunks.edges), tape.parameters[_SCALES]))


def _grads(x: Tensor, grad: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the input, the weight and the bias."""
    return depthwise.convolve(grad, weight.flip(2)), depthwise.weight_grad(x, grad, weight), grad.sum(dim=(0, 1))
