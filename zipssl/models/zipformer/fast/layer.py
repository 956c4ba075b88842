"""A whole layer as one autograd node with a backward pass written by hand. `Layer` is its plain twin."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from zipssl.models.autograd import AutogradContext
from zipssl.models.shapes import PaddedRows
from zipssl.models.zipformer.draws import LayerDraws
from zipssl.models.zipformer.fast import attention, modules
from zipssl.models.zipformer.fast.site import Site
from zipssl.models.zipformer.layer import Layer, Timeline
from zipssl.models.zipformer.stack import LayerPath

Sites = dict[str, Site]


class HandWrittenPath(LayerPath):
    def layer(self, layer: Layer, x: Tensor, timeline: Timeline, draws: LayerDraws, mask: Tensor | None) -> Tensor:
        """Everything runs in the precision of `x`, whatever autocast says."""
        parameters = dict(layer.named_parameters())
        names = [name.partition(".")[::2] for name in parameters]
        plan = _Plan(names, layer.self_attn_weights.num_heads, timeline, PaddedRows.of(x), draws)
        x = _FastLayer.apply(x, plan, *parameters.values())
        return x if mask is None else x * mask


def _forward(sites: Sites, inputs: Tensor, plan: "_Plan") -> Tensor:
    inputs = plan.rows.with_spare(inputs)
    weights = attention.attention_weights(sites["self_attn_weights"], inputs, plan.num_heads)
    x = modules.feed_forward(sites["feed_forward1"], inputs)
    x = attention.nonlin_attention(sites["nonlin_attention"], x, weights)
    x = attention.self_attention(sites["self_attn1"], x, weights)
    x = modules.convolution(sites["conv_module1"], x)
    x = modules.feed_forward(sites["feed_forward2"], x)
    x = plan.rows.with_spare(modules.bypass(sites["bypass_mid"], inputs, x))
    x = attention.self_attention(sites["self_attn2"], x, weights)
    x = modules.convolution(sites["conv_module2"], x)
    x = modules.feed_forward(sites["feed_forward3"], x)
    return modules.bypass(sites["bypass"], inputs, modules.norm(sites["norm"], x))


def _backward(sites: Sites, grad: Tensor, plan: "_Plan") -> Tensor:
    weights = sites["self_attn_weights"].saved["weights"]
    inputs_grad, grad = modules.bypass_backward(sites["bypass"], grad)
    grad = plan.rows.with_spare(modules.norm_backward(sites["norm"], grad))
    modules.feed_forward_backward(sites["feed_forward3"], grad)
    modules.convolution_backward(sites["conv_module2"], grad)
    second = attention.self_attention_backward(sites["self_attn2"], grad, weights)
    bypassed_grad, grad = modules.bypass_backward(sites["bypass_mid"], grad)
    grad = plan.rows.with_spare(grad)
    modules.feed_forward_backward(sites["feed_forward2"], grad)
    modules.convolution_backward(sites["conv_module1"], grad)
    first = attention.self_attention_backward(sites["self_attn1"], grad, weights)
    nonlin = attention.nonlin_attention_backward(sites["nonlin_attention"], grad, weights)
    modules.feed_forward_backward(sites["feed_forward1"], grad)
    attention.attention_weights_backward(sites["self_attn_weights"], grad, [first, second], nonlin)
    return inputs_grad.add_(bypassed_grad).add_(grad)


@dataclass(frozen=True)
class _Plan:
    names: list[tuple[str, str]]  # Each parameter's module, and its name there.
    num_heads: int
    timeline: Timeline
    rows: PaddedRows
    draws: LayerDraws

    def sites(self, parameters: tuple[Tensor, ...]) -> Sites:
        sites = {module: Site(self.timeline, self.rows, draws) for module, draws in self.draws.items()}
        for (module, name), parameter in zip(self.names, parameters, strict=True):
            sites[module].parameters[name] = parameter
        return sites


class _FastLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, plan: _Plan, *parameters: Tensor) -> Tensor:
        sites = plan.sites(parameters)
        with torch.autocast(x.device.type, enabled=False):
            output = _forward(sites, x.detach(), plan)
        # Autograd holds every tensor, so that checkpointing can drop them and its hooks can count them.
        saved = {(module, name): tensor for module, site in sites.items() for name, tensor in site.saved.items()}
        ctx.save_for_backward(*parameters, *saved.values())
        ctx.plan, ctx.saved_names = plan, list(saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, tensors = ctx.plan, ctx.saved_tensors
        sites = plan.sites(tensors[: len(plan.names)])
        for (module, name), tensor in zip(ctx.saved_names, tensors[len(plan.names) :], strict=True):
            sites[module].saved[name] = tensor
        with torch.autocast(grad.device.type, enabled=False):
            grad = _backward(sites, grad.contiguous(), plan)
        return grad, None, *(sites[module].grads.get(name) for module, name in plan.names)
