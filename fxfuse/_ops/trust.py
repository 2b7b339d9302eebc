"""Says which of vmap's batching rules give exactly what a loop would, in values and gradients.

A rule is trusted if its op has a row in the op table, and the op sweep in tests/ops puts torch's
samples for such ops in loops. Some rules are right except in a corner. Those corners are listed
here, as tests on the arguments of the ATen op, so that they hold for every spelling and inside
every composite op.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fxfuse._base import internals
from fxfuse._ops import table as ops
from fxfuse._ops.properties import Op

#: The arguments of an ATen op, by the names in its schema.
Given = Mapping[str, Any]


def _scales_oddly(given: Given) -> bool:
    """With `beta=0` the first operand is ignored, even its NaNs. vmap multiplies it by zero."""
    is_inexact = given["self"].is_floating_point() or given["self"].is_complex()
    return not (is_inexact and given.get("beta", 1) and given.get("alpha", 1))


def _is_over_all_dims(given: Given) -> bool:
    """With no `dim`, ties share the gradient. vmap adds a `dim`, and then one of them gets it."""
    return given.keys() == {"self"}


def _solves_across_ranks(given: Given) -> bool:
    """If only one operand has batch dimensions, vmap may take the other's matrices for vectors."""
    a, b = given["A"], given["B"]
    return bool(a.dim() != b.dim() and a.shape[:-1] != b.shape)


_CORNERS: dict[Op, Callable[[Given], object]] = {
    **dict.fromkeys(ops.SCALED_PRODUCTS, _scales_oddly),
    **dict.fromkeys((ops.MAX, ops.MIN, *ops.MEDIANS), _is_over_all_dims),
    **dict.fromkeys((ops.ARGMAX, ops.ARGMIN), lambda g: g.get("dim") is None and g.get("keepdim")),
    **dict.fromkeys((ops.SELECT_SCATTER, ops.INDEX_FILL), lambda g: True),
    **dict.fromkeys(ops.STRIDED, lambda g: g.get("storage_offset") is not None),
    ops.op_of(torch.linalg.solve_ex): _solves_across_ranks,
    ops.INDEX_SELECT: lambda g: not g["index"].dim(),
    ops.ROLL: lambda g: not g["self"].dim(),
    # These gradients depend on which rows one call looks up.
    ops.TABLE_LOOKUP: lambda g: g.get("scale_grad_by_freq") or g.get("sparse"),
    ops.VIEW: lambda g: "dtype" in g,
}


def is_corner(func: internals.OpOverload, given: Given) -> bool:
    """Whether vmap's rule for an ATen op, in place or not, is wrong for these arguments."""
    op = ops.op_of(ops.out_of_place(func) or func)
    return op in _CORNERS and bool(_CORNERS[op](given))
