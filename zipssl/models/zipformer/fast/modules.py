"""The modules that need no attention weights, each as a forward and a backward function.

A branch returns the residual with its own output added. Its backward function adds to the residual's gradient in place.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.models.blocks import NORM_FLOOR, SWOOSH_L, SWOOSH_R, SWOOSH_SLOPE, Swoosh
from zipssl.models.zipformer.fast.depthwise import depthwise_backward, subtract_depthwise
from zipssl.models.zipformer.fast.tape import ModuleTape


def feed_forward(tape: ModuleTape, x: Tensor) -> Tensor:
    return tape.add_branch(_swoosh(tape, SWOOSH_L, tape.subtract_linear("in_proj", x, SWOOSH_L.shift)), x)


def feed_forward_backward(tape: ModuleTape, grad: Tensor) -> None:
    tape.in_proj_backward(_swoosh_backward(tape, SWOOSH_L, tape.out_proj_backward(grad)), grad)


def convolution(tape: ModuleTape, x: Tensor) -> Tensor:
    values, gate = tape.linear("in_proj", x).chunk(2, dim=2)
    tape.save_if_fired("gate", gate)
    gate_sigmoid = tape.saved["gate_sigmoid"] = gate.sigmoid().mul_(tape.frame_info.valid)
    gated = tape.saved["gated"] = values * gate_sigmoid
    return tape.add_branch(_swoosh(tape, SWOOSH_R, subtract_depthwise(tape, gated, SWOOSH_R.shift)), x)


def convolution_backward(tape: ModuleTape, grad: Tensor) -> None:
    gated, sigmoid = tape.saved["gated"], tape.saved["gate_sigmoid"]
    hidden_grad = _swoosh_backward(tape, SWOOSH_R, tape.out_proj_backward(grad))
    gated_grad = depthwise_backward(tape, gated, hidden_grad)
    gate_grad, values_grad = gated_grad * gated, gated_grad * sigmoid
    gate_grad.addcmul_(gate_grad, sigmoid, value=-1)
    tape.in_proj_backward(tape.rows.join(values_grad, tape.adjust("gate", gate_grad)), grad)


def norm(tape: ModuleTape, x: Tensor) -> Tensor:
    bias = tape.parameters["bias"]
    length = torch.linalg.vector_norm(x - bias.to(x.dtype), dim=2, keepdim=True).to(bias.dtype)
    power = (length.square() / x.shape[2]).clamp(min=NORM_FLOOR)
    tape.saved.update(input=x, power=power)
    return x * (tape.parameters["log_scale"].exp() * power.rsqrt()).to(x.dtype)


def norm_backward(tape: ModuleTape, grad: Tensor) -> Tensor:
    bias, log_scale = tape.parameters["bias"], tape.parameters["log_scale"]
    x, power = tape.saved["input"], tape.saved["power"]
    direct = grad * (log_scale.exp() * power.rsqrt()).to(x.dtype)
    log_scale_grads = (direct * x).sum(dim=2, keepdim=True).to(bias.dtype)
    bias_grads = (x - bias.to(x.dtype)).mul_((log_scale_grads / (power * x.shape[2])).to(x.dtype))
    tape.grads["bias"] = bias_grads.sum(dim=(0, 1))
    tape.grads["log_scale"] = tape.draws.adjust("scale", log_scale, log_scale_grads.sum())
    return tape.adjust("input", direct.sub_(bias_grads))


def bypass(tape: ModuleTape, direct: Tensor, processed: Tensor) -> Tensor:
    factor = tape.saved["factor"] = tape.draws.drop(tape.parameters["bypass_scale"].to(direct.dtype)[None, None])
    change = tape.saved["change"] = processed - direct
    output = torch.addcmul(direct, change, factor)
    tape.save_if_fired("output", output)
    return output


def bypass_backward(tape: ModuleTape, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the direct and the processed input."""
    grad, scale = tape.adjust("output", grad), tape.parameters["bypass_scale"]
    processed_grad, scale_grads = grad * tape.saved["factor"], (grad * tape.saved["change"]).sum(dim=1, keepdim=True)
    scale_grad = tape.draws.drop(scale_grads).sum(dim=(0, 1), dtype=scale.dtype)
    tape.grads["bypass_scale"] = tape.draws.adjust("scale", scale, scale_grad)
    return grad - processed_grad, processed_grad


def _swoosh(tape: ModuleTape, swoosh: Swoosh, flipped: Tensor) -> Tensor:
    """Swoosh and dropout of x, given `flipped = swoosh.shift - x`, which is overwritten.

    One sigmoid gives both the value and the derivative, since softplus(x - shift) = -log(sigmoid(flipped)).
    """
    scale, sigmoid = _dropout_scale(tape, flipped), flipped.sigmoid()
    tape.saved.update({"flipped": flipped.clone()} if tape.fires("hidden") else {"sigmoid": sigmoid})
    # A logarithm costs a third of a log-sigmoid, so it is used unless the sigmoid has underflowed.
    is_safe = float(flipped.min()) > math.log(torch.finfo(flipped.dtype).tiny)
    curve = sigmoid.log() if is_safe else functional.logsigmoid(flipped)
    offset = scale * -(SWOOSH_SLOPE * swoosh.shift + swoosh.offset)
    return torch.addcmul(offset, curve.sub_(flipped, alpha=SWOOSH_SLOPE), scale, value=-1, out=flipped)


def _swoosh_backward(tape: ModuleTape, swoosh: Swoosh, grad: Tensor) -> Tensor:
    """Overwrites `grad`."""
    fires, scale = tape.fires("hidden"), _dropout_scale(tape, grad)
    sigmoid = tape.saved["flipped"].sigmoid() if fires else tape.saved["sigmoid"]
    grad.mul_(torch.addcmul((1 - SWOOSH_SLOPE) * scale, sigmoid, scale, value=-1))
    return tape.draws.adjust("hidden", swoosh.shift - tape.saved["flipped"], grad) if fires else grad


def _dropout_scale(tape: ModuleTape, hidden: Tensor) -> Tensor:
    return hidden.new_ones(1, 1, hidden.shape[2]) if tape.draws.hidden_scale is None else tape.draws.hidden_scale
