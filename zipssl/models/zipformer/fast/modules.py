"""The modules that need no attention weights, each as a forward and a backward function.

A branch returns the residual with its own output added. Its backward function adds to the residual's gradient in place.
"""

from torch import Tensor

from zipssl.models.zipformer.fast import pointwise, products
from zipssl.models.zipformer.fast.site import Site
from zipssl.models.zipformer.layer import SWOOSH_L, SWOOSH_R, SWOOSH_SLOPE, Swoosh


def feed_forward(site: Site, x: Tensor) -> Tensor:
    return site.leave(_activate(site, SWOOSH_L, site.subtract_linear("in_proj", x, SWOOSH_L.shift)), x)


def feed_forward_backward(site: Site, grad: Tensor) -> None:
    site.enter_backward(_activate_backward(site, SWOOSH_L, site.leave_backward(grad)), grad)


def convolution(site: Site, x: Tensor) -> Tensor:
    values, gate = site.linear("in_proj", x).chunk(2, dim=2)
    site.watch("gate", gate)
    gated, opening = pointwise.glu(values, gate, site.timeline.valid)
    site.saved.update(gated=gated, opening=opening)
    weight, bias = site.parameters["depthwise_conv.weight"], site.parameters["depthwise_conv.bias"]
    return site.leave(_activate(site, SWOOSH_R, products.depthwise(gated, -weight, SWOOSH_R.shift - bias)), x)


def convolution_backward(site: Site, grad: Tensor) -> None:
    weight, gated = site.parameters["depthwise_conv.weight"], site.saved["gated"]
    hidden_grad = _activate_backward(site, SWOOSH_R, site.leave_backward(grad))
    site.grads["depthwise_conv.weight"] = products.depthwise_weight_grad(gated, hidden_grad, weight)
    site.grads["depthwise_conv.bias"] = hidden_grad.sum(dim=(0, 1))
    gated_grad = products.depthwise(hidden_grad, weight.flip(2))
    values_grad, gate_grad = pointwise.glu_backward(gated_grad, gated, site.saved["opening"])
    site.enter_backward(site.rows.join(values_grad, site.adjust("gate", gate_grad)), grad)


def norm(site: Site, x: Tensor) -> Tensor:
    output, power = pointwise.norm(x, site.parameters["bias"], site.parameters["log_scale"])
    site.saved.update(input=x, power=power)
    return output


def norm_backward(site: Site, grad: Tensor) -> Tensor:
    log_scale = site.parameters["log_scale"]
    grad, site.grads["bias"], log_scale_grad = pointwise.norm_backward(
        grad, site.saved["input"], site.parameters["bias"], log_scale, site.saved["power"]
    )
    site.grads["log_scale"] = site.draws.adjust("scale", log_scale, log_scale_grad)
    return site.adjust("input", grad)


def bypass(site: Site, direct: Tensor, processed: Tensor) -> Tensor:
    site.saved["factor"] = site.draws.drop(site.parameters["bypass_scale"].to(direct.dtype)[None, None])
    output, site.saved["change"] = pointwise.bypass(direct, processed, site.saved["factor"])
    site.watch("output", output)
    return output


def bypass_backward(site: Site, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the direct and the processed input."""
    grad, scale = site.adjust("output", grad), site.parameters["bypass_scale"]
    processed_grad, scale_grads = pointwise.bypass_backward(grad, site.saved["change"], site.saved["factor"])
    scale_grad = site.draws.drop(scale_grads).sum(dim=(0, 1), dtype=scale.dtype)
    site.grads["bypass_scale"] = site.draws.adjust("scale", scale, scale_grad)
    return grad - processed_grad, processed_grad


def _activate(site: Site, swoosh: Swoosh, flipped: Tensor) -> Tensor:
    """Swoosh and dropout of `swoosh.shift - flipped`."""
    if site.fires("hidden"):
        site.saved["flipped"] = flipped.clone()
    scale = _hidden_scale(site, flipped)
    hidden, sigmoid = pointwise.swoosh(flipped, scale, scale * -(SWOOSH_SLOPE * swoosh.shift + swoosh.offset))
    if not site.fires("hidden"):
        site.saved["sigmoid"] = sigmoid
    return hidden


def _activate_backward(site: Site, swoosh: Swoosh, grad: Tensor) -> Tensor:
    if not site.fires("hidden"):
        return pointwise.swoosh_backward(grad, site.saved["sigmoid"], _hidden_scale(site, grad))
    flipped = site.saved["flipped"]
    grad = pointwise.swoosh_backward(grad, flipped.sigmoid(), _hidden_scale(site, grad))
    return site.draws.adjust("hidden", swoosh.shift - flipped, grad)


def _hidden_scale(site: Site, hidden: Tensor) -> Tensor:
    return hidden.new_ones(1, 1, hidden.shape[2]) if site.draws.hidden_scale is None else site.draws.hidden_scale
