"""A whole layer as one autograd node with a hand-written backward pass. It must match `Layer`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from zipssl.models.autograd import AutogradContext
from zipssl.models.shapes import PaddedRows
from zipssl.models.zipformer.draws import LayerDraws
from zipssl.models.zipformer.fast import attention, modules
from zipssl.models.zipformer.fast.tape import ModuleTape
from zipssl.models.zipformer.layer import FrameInfo, Layer
from zipssl.models.zipformer.stack import LayerPath

Tapes = dict[str, ModuleTape]


class HandWrittenPath(LayerPath):
    def layer(self, layer: Layer, x: Tensor, frame_info: FrameInfo, draws: LayerDraws, mask: Tensor | None) -> Tensor:
        """Everything runs in the precision of `x`, whatever autocast says."""
        parameters = dict(layer.named_parameters())
        names = [name.partition(".")[::2] for name in parameters]
        call = _LayerCall(names, layer.self_attn_weights.num_heads, frame_info, PaddedRows.of(x), draws)
        x = _HandWrittenLayer.apply(x, call, *parameters.values())
        return x if mask is None else x * mask


def _forward(tapes: Tapes, inputs: Tensor, call: "_LayerCall") -> Tensor:
    inputs = call.rows.with_spare(inputs)
    weights = attention.attention_weights(tapes["self_attn_weights"], inputs, call.num_heads)
    x = modules.feed_forward(tapes["feed_forward1"], inputs)
    x = attention.nonlin_attention(tapes["nonlin_attention"], x, weights)
    x = attention.self_attention(tapes["self_attn1"], x, weights)
    x = modules.convolution(tapes["conv_module1"], x)
    x = modules.feed_forward(tapes["feed_forward2"], x)
    x = call.rows.with_spare(modules.bypass(tapes["bypass_mid"], inputs, x))
    x = attention.self_attention(tapes["self_attn2"], x, weights)
    x = modules.convolution(tapes["conv_module2"], x)
    x = modules.feed_forward(tapes["feed_forward3"], x)
    return modules.bypass(tapes["bypass"], inputs, modules.norm(tapes["norm"], x))


def _backward(tapes: Tapes, grad: Tensor, call: "_LayerCall") -> Tensor:
    weights = tapes["self_attn_weights"].saved["weights"]
    inputs_grad, grad = modules.bypass_backward(tapes["bypass"], grad)
    grad = call.rows.with_spare(modules.norm_backward(tapes["norm"], grad))
    modules.feed_forward_backward(tapes["feed_forward3"], grad)
    modules.convolution_backward(tapes["conv_module2"], grad)
    second = attention.self_attention_backward(tapes["self_attn2"], grad, weights)
    bypassed_grad, grad = modules.bypass_backward(tapes["bypass_mid"], grad)
    grad = call.rows.with_spare(grad)
    modules.feed_forward_backward(tapes["feed_forward2"], grad)
    modules.convolution_backward(tapes["conv_module1"], grad)
    first = attention.self_attention_backward(tapes["self_attn1"], grad, weights)
    nonlin = attention.nonlin_attention_backward(tapes["nonlin_attention"], grad, weights)
    modules.feed_forward_backward(tapes["feed_forward1"], grad)
    attention.attention_weights_backward(tapes["self_attn_weights"], grad, [first, second], nonlin)
    return inputs_grad.add_(bypassed_grad).add_(grad)


@dataclass(frozen=True)
class _LayerCall:
    """The arguments of a layer that need no gradient."""

    names: list[tuple[str, str]]  # Each parameter's module, and its name there.
    num_heads: int
    frame_info: FrameInfo
    rows: PaddedRows
    draws: LayerDraws

    def tapes(self, parameters: tuple[Tensor, ...]) -> Tapes:
        tapes = {module: ModuleTape(self.frame_info, self.rows, draws) for module, draws in self.draws.items()}
        for (module, name), parameter in zip(self.names, parameters, strict=True):
            tapes[module].parameters[name] = parameter
        return tapes


class _HandWrittenLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, call: _LayerCall, *parameters: Tensor) -> Tensor:
        tapes = call.tapes(parameters)
        with torch.autocast(x.device.type, enabled=False):
            output = _forward(tapes, x.detach(), call)
        # Autograd holds every tensor, so that checkpointing can drop them and its hooks can count them.
        saved = {(module, name): tensor for module, tape in tapes.items() for name, tensor in tape.saved.items()}
        ctx.save_for_backward(*parameters, *saved.values())
        ctx.call, ctx.saved_names = call, list(saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, tensors = ctx.call, ctx.saved_tensors
        tapes = call.tapes(tensors[: len(call.names)])
        for (module, name), tensor in zip(ctx.saved_names, tensors[len(call.names) :], strict=True):
            tapes[module].saved[name] = tensor
        with torch.autocast(grad.device.type, enabled=False):
            grad = _backward(tapes, grad.contiguous(), call)
        return grad, None, *(tapes[module].grads.get(name) for module, name in call.names)
