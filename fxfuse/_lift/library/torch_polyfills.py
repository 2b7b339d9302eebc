"""Ops of torch that cannot be batched as a whole, written again in steps that can.

Each raises for a case that it does not spell out, so that the loop is left to Python.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

Tensor = torch.Tensor


def keep_versions(*tensors: Tensor) -> None:
    """Has the commit write to these as a kernel does, without counting a new version."""
    raise NotImplementedError("a nest has a rule for this")


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Batch norm in training, whose running statistics are updated in place."""
    if running_mean.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError
    if x.dtype not in (running_mean.dtype, torch.float16, torch.bfloat16):
        raise NotImplementedError
    keep_versions(running_mean, running_var)
    with torch.no_grad():
        wide, dims = x.to(running_mean.dtype), [0, *range(2, x.dim())]
        mean, var = wide.mean(dims), wide.var(dims)
        running_mean.mul_(1 - momentum).add_(mean * momentum)
        running_var.mul_(1 - momentum).add_(var * momentum)
    return functional.batch_norm(x, None, None, weight, bias, True, 0.0, eps)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with dropout, as the CPU computes it. Other devices draw inside a fused kernel."""
    if query.device.type != "cpu" or query.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError
    if enable_gqa or (is_causal and attn_mask is not None):
        raise NotImplementedError
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = query @ key.transpose(-2, -1) * factor
    shape = scores.shape
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    if scores.shape != shape or scores.dtype is not query.dtype:
        raise NotImplementedError
    is_shut = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_shut, 0).softmax(-1).masked_fill(is_shut, 0)
    return (functional.dropout(weights, dropout_p) if dropout_p else weights) @ value


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """vmap has no rule for this loss."""
    if size_average is not None or reduce is not None:
        raise NotImplementedError
    if not input.is_floating_point() or not target.is_floating_point():
        raise NotImplementedError
    if torch.is_autocast_enabled(input.device.type):
        # Autocast widens the operands of this loss, and of none of its steps.
        input = input.to(torch.promote_types(input.dtype, torch.float32))
        target = target.to(torch.promote_types(target.dtype, torch.float32))
    each = target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    if reduction == "batchmean":
        return each.sum() / input.shape[0] if input.dim() else each.sum()
    if reduction not in ("none", "mean", "sum"):
        raise NotImplementedError
    return each if reduction == "none" else each.mean() if reduction == "mean" else each.sum()


def fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """vmap has no rule for this either."""
    if wrap or x.dim() != 2 or isinstance(fill_value, Tensor):
        raise NotImplementedError
    places = range(min(x.shape[0], x.shape[1]))
    x[places, places] = fill_value
    return x


def variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    """The wrapper that old code puts around every tensor."""
    return data.detach().requires_grad_(requires_grad)


class Context:
    """The `ctx` of a custom Function. A call of any other method leaves the loop to Python."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        """As in eager."""
        self.saved_tensors = tensors


def type_name(dtype: torch.dtype, device: torch.device) -> str:
    """What `x.type()` returns. This one runs natively."""
    return torch.empty(0, dtype=dtype, device=device).type()


def converted(kind: Any, device: torch.device) -> tuple[torch.device, torch.dtype]:
    """Where `x.type(kind)` puts a tensor from this device, and in which dtype. It runs natively."""
    model = torch.empty(0, device=device).type(kind)
    return model.device, model.dtype


def legacy_type(x: Tensor, dtype: Any = None) -> Tensor | str:
    """`x.type()`, which takes classes such as `torch.FloatTensor` and their names."""
    if dtype is None:
        return type_name(x.dtype, x.device)
    return x.to(dtype) if isinstance(dtype, torch.dtype) else x.to(*converted(dtype, x.device))


def legacy_new(x: Tensor, *given: Any) -> Tensor:
    """`x.new(2, 3)` takes sizes, and `x.new([2, 3])` takes elements."""
    if not given or isinstance(given[0], (int, torch.Size)):
        return x.new_empty(*given or (0,))
    if len(given) > 1 or not isinstance(given[0], (list, tuple)):
        raise NotImplementedError
    return x.new_tensor(given[0])


def equal(x: Tensor, other: Tensor) -> bool:
    """It returns a Python bool."""
    if x.dtype is not other.dtype or x.device != other.device:
        raise NotImplementedError
    return x.shape == other.shape and bool((x == other).all())


def allclose(x: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> bool:
    """So does this."""
    return bool(torch.isclose(x, other, *args, **kwargs).all())


ALWAYS: dict[object, Any] = {
    Tensor.fill_diagonal_: fill_diagonal,
    Tensor.type: legacy_type,
    Tensor.new: legacy_new,
    **dict.fromkeys((torch.equal, Tensor.equal), equal),
    **dict.fromkeys((torch.allclose, Tensor.allclose), allclose),
    functional.kl_div: kl_div,
    torch.autograd.Variable: variable,
}
#: For calls that turn out to draw, or to change an argument.
FUNCTIONS: dict[object, Callable[..., Tensor]] = {
    torch.batch_norm: batch_norm,
    functional.scaled_dot_product_attention: attention,
}
