"""Joins compiled code to eager's autograd, and compares it with the plain graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from fxfuse._base import internals

Tensor = torch.Tensor
#: An argument of a lowered graph. A size is an int.
Argument: TypeAlias = Tensor | float
Gradients: TypeAlias = Sequence[Tensor | None]
GraphFunction: TypeAlias = Callable[..., Sequence[Tensor]]
#: From the saved tensors and the outputs' gradients to the arguments', or to None if it cannot.
Backward: TypeAlias = Callable[[Sequence[Tensor], Gradients], Gradients | None]


class Forward(NamedTuple):
    """The result of a compiled forward pass."""

    outputs: Sequence[Tensor]
    differentiable: Sequence[bool]
    saved: Sequence[Tensor] = ()
    backward: Backward | None = None


Compiled: TypeAlias = Callable[[Sequence[Argument]], Forward]


def needs_grad(value: object) -> bool:
    """Whether an argument is a tensor that requires a gradient."""
    return isinstance(value, Tensor) and value.requires_grad


def call(
    compiled: Compiled, plain: GraphFunction, arguments: Sequence[Argument]
) -> Sequence[Tensor]:
    """Calls compiled code whose uncompiled form is `plain`."""
    if torch.is_grad_enabled() and any(map(needs_grad, arguments)):
        apply: GraphFunction = _Differentiable.apply
        return apply(compiled, plain, *arguments)
    return compiled(arguments).outputs


class _Differentiable(torch.autograd.Function):
    """Uses the compiled backward where it can, and otherwise recomputes with the plain graph.

    That is for second derivatives, since compiled code cannot be differentiated, and for an output
    whose backward pass comes after that of another.
    """

    @staticmethod
    def forward(ctx: Any, compiled: Compiled, plain: GraphFunction, *arguments: Argument) -> Any:
        outputs, differentiable, saved, ctx.compiled = compiled(arguments)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.has_saved = bool(saved)
        # Saving the arguments would forbid changes to them that eager allows.
        ctx.plain, ctx.arguments, ctx.versions = plain, arguments, _versions(arguments)
        #: The outputs from which a backward pass may still start, and whether one has freed things.
        ctx.open, ctx.is_freed = {k for k, x in enumerate(differentiable) if x}, False
        if not all(differentiable):
            # Marking an argument that is returned as it is would mark the user's tensor.
            pairs = list(zip(outputs, differentiable, strict=True))
            outputs = [x if needed else x.detach() for x, needed in pairs]
            ctx.mark_non_differentiable(
                *(x for x, p in zip(outputs, pairs, strict=True) if not p[1])
            )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        used = {k for k, grad in enumerate(grads) if grad is not None}
        if not used <= ctx.open or ctx.arguments is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        arguments, higher, is_freed = ctx.arguments, torch.is_grad_enabled(), ctx.is_freed
        saved = () if is_freed else ctx.saved_tensors
        if not internals.keeps_graph():
            ctx.open, ctx.is_freed = ctx.open - used if ctx.has_saved else ctx.open, True
            ctx.arguments = arguments if ctx.open else None
        with internals.without_autocast():
            if not (higher or is_freed) and ctx.compiled and all(map(_has_memory, grads)):
                if (found := ctx.compiled(saved, grads)) is not None:
                    return None, None, *_apart(found, grads)
            if _versions(arguments) != ctx.versions:
                raise RuntimeError(
                    "a tensor needed for this gradient was modified by an inplace operation"
                )
            with torch.enable_grad():
                # Aliases keep apart the gradients of inputs that are computed from each other.
                inputs = [x.view_as(x) if needs_grad(x) else x for x in arguments]
                return None, None, *gradients(inputs, ctx.plain(*inputs), grads, higher)


def _versions(values: Sequence[object]) -> list[int]:
    return [internals.version(x) for x in values if isinstance(x, Tensor) and not x.is_inference()]


def _has_memory(grad: Tensor | None) -> bool:
    """False for a gradient that is sparse, lazy or dual, or batched by a vectorised Jacobian."""
    if grad is None:
        return True
    is_plain = type(grad) is Tensor and internals.has_storage(grad)
    return is_plain and not internals.is_lazy(grad) and not internals.has_dual_level()


def _apart(found: Gradients, given: Gradients) -> list[Tensor | None]:
    """A leaf may keep its gradient as `.grad`, so no two gradients may share memory."""
    seen = {x.untyped_storage().data_ptr() for x in given if x is not None}
    own = []
    for x in found:
        if x is not None:
            if (address := x.untyped_storage().data_ptr()) in seen:
                x = x.clone()
            seen.add(address)
        own.append(x)
    return own


def gradients(
    inputs: Sequence[object], outputs: Sequence[Tensor], grads: Gradients, higher: bool = False
) -> list[Tensor | None]:
    """The gradient of each input, or None."""
    used = [
        (o, g) for o, g in zip(outputs, grads, strict=True) if g is not None and o.requires_grad
    ]
    if not used:
        return [None] * len(inputs)
    roots, weights = zip(*used, strict=True)
    wanted = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    found = iter(
        torch.autograd.grad(roots, wanted, weights, create_graph=higher, allow_unused=True)
    )
    return [next(found) if needs_grad(x) else None for x in inputs]


def are_finite(values: Iterable[Tensor | None]) -> bool:
    """A zero that stands in for a missing gradient does harm only by making a NaN: 0 * inf.

    False for gradients that vmap has batched, whose values cannot be read.
    """
    return all(internals.has_storage(x) and x.sum().isfinite() for x in values if x is not None)


def agree(compiled: GraphFunction, plain: GraphFunction, arguments: Sequence[Argument]) -> bool:
    """Whether two functions give the same outputs and gradients, up to rounding."""
    want, got = _observed(plain, arguments), _observed(compiled, arguments)
    if all(map(is_close, got, want)):
        return True
    # A result that is what is left after a cancellation, or that lies on the edge of a `relu`, can
    # differ much by rounding alone. Then it does so too if the arguments move by a rounding error.
    generator = torch.Generator().manual_seed(0)
    nearby = _observed(plain, [_nudged(x, generator) for x in arguments])
    return all(map(is_close, got, want, nearby))


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    drawn = torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.sub_(0.5).to(like)


def _nudged(x: Argument, generator: torch.Generator) -> Argument:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return x
    factor = 1 + 16 * torch.finfo(x.dtype).eps * _noise(x, generator)
    return (x.detach() * factor).requires_grad_(x.requires_grad)


def _observed(function: GraphFunction, arguments: Sequence[Argument]) -> list[Tensor | None]:
    inputs = [
        x.detach().requires_grad_(x.requires_grad and torch.is_grad_enabled())
        if isinstance(x, Tensor) and x.requires_grad
        else x
        for x in arguments
    ]
    outputs, generator = function(*inputs), torch.Generator().manual_seed(0)
    tangents = [_noise(x, generator) if x.requires_grad else None for x in outputs]
    with torch.autograd.set_detect_anomaly(False):
        return [*(x.detach() for x in outputs), *gradients(inputs, outputs, tangents)]


def is_close(got: Tensor | None, want: Tensor | None, nearby: Tensor | None = None) -> bool:
    """Whether two tensors differ only by rounding, or by as much as `nearby` does from `want`."""
    if got is None or want is None:
        return got is want
    if (got.shape, got.dtype, got.layout) != (want.shape, want.dtype, want.layout):
        return False
    allowed = 0.0 if nearby is None else 32 * _distance(nearby, want)
    if want.is_floating_point():
        finite = want.nan_to_num(0, 0, 0)
        allowed += torch.finfo(want.dtype).eps ** 0.5 * _distance(finite, torch.zeros_like(want))
    return _distance(got, want) <= allowed


def _distance(a: Tensor, b: Tensor) -> float:
    """Equal infinities and NaNs are no distance apart. Unequal integers are 1 apart."""
    if not a.is_floating_point():
        return float((a != b).sum())
    gap = (a - b).masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)
    wide = torch.float32 if a.device.type == "mps" else torch.float64
    return float(torch.linalg.vector_norm(gap, dtype=wide).nan_to_num(torch.inf))
