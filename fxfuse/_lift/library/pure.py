"""Per-lane calls: a pure function with no rule runs on real objects, once for each distinct lane.

Tensors among its arguments are computed at once, for all lanes together, and handed over as rows.
"""

from __future__ import annotations

import enum
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.utils._pytree as pytree

from fxfuse._base import internals
from fxfuse._base.refusals import Reason, Refusal, guarded
from fxfuse._lanes.axes import Array
from fxfuse._lift.library import polyfills, torch_polyfills
from fxfuse._lift.primitives import plain
from fxfuse._lift.state import branches, cells, extents, fetch, host, members, memory, values
from fxfuse._lift.state.nest import Nest
from fxfuse._lift.state.values import UNBOUND, Args, Buffer, Kwargs, Ragged, Value, View
from fxfuse._ops.spellings import Function

_FUNCTIONS = frozenset(
    {ord, chr, bin, hex, oct, divmod, complex, bytes, frozenset, hash}
    | {torch.finfo, torch.iinfo, torch.device, torch.Size, torch.get_default_dtype}
    | {torch.promote_types, torch.can_cast, torch.broadcast_shapes, torch.cuda.is_available}
    | {torch.is_autocast_enabled, torch.is_inference_mode_enabled, torch.compiler.is_compiling}
    | {vars(torch.jit)["is_scripting"], vars(torch.jit)["is_tracing"], *internals.PURE_QUERIES}
    | {polyfills.ranking, polyfills.best_place, torch_polyfills.type_name}
    | {torch_polyfills.converted}
)
#: Their functions only compute, apart from those that `_IMPURE` matches.
_PACKAGES = frozenset(
    "math cmath statistics _statistics bisect _bisect re string textwrap unicodedata colorsys "
    "posixpath numpy scipy".split()
)
_IMPURE = re.compile(
    r"random|rvs|\bio\b|testing|ctypes|f2py|insort|save|load|file|memmap|txt|regex|print|info$"
    r"|\.set(err|buf|_)|errstate|config|posixpath\.(?!join|split|basename|dirname|normpath)"
)
_LEGACY_TYPE: Any = type(torch.FloatTensor)
_IMMUTABLE = (str, bytes, int, float, complex, tuple, range, frozenset, np.generic, re.Pattern)
#: The methods that leave a container as it is. An array is made read-only instead.
_READING = frozenset(
    "index count copy union intersection difference symmetric_difference issubset issuperset "
    "isdisjoint most_common total".split()
)


def is_function(target: Any) -> bool:
    """Whether a function's result depends only on its arguments, and it has no other effect."""
    if target in _FUNCTIONS or isinstance(target, np.ufunc | enum.EnumType):
        return True
    module, name = getattr(target, "__module__", None), getattr(target, "__name__", "")
    if type(module) is not str or module.partition(".")[0] not in _PACKAGES:
        return False
    return name in ("finfo", "iinfo") or not _IMPURE.search(f"{module}.{name}")


def is_method(category: type, name: str) -> bool:
    """Like `is_function`, for a method that is written in C."""
    if category is np.ndarray:
        return name not in ("tofile", "dump", "resize", "setflags") and not name.startswith("__")
    return issubclass(category, _IMMUTABLE) or name in _READING


def call(nest: Nest, function: Function, args: Args, kwargs: Kwargs) -> Value:
    """Calls a pure function in each lane."""
    count, names, known = len(args), tuple(kwargs), dict[tuple[int, ...], Any]()
    views: list[View] = []

    def tensors(nest: Nest, value: Value) -> Value:
        if function is hash:
            raise Refusal(Reason.CALL, "the hash of a tensor, which a copy does not share")
        views.append(memory.view_of(nest, value))
        return plain.real_tensors(nest, value)

    def once(*given: Any) -> Any:
        given = tuple(map(_protected, given))
        return function(*given[:count], **dict(zip(names, given[count:], strict=True)))

    def once_for_each_tensor(*given: Any) -> Any:
        result = known.get(key := tuple(map(id, given)), UNBOUND)
        if result is UNBOUND:
            result = once(*given)
            for leaf in pytree.tree_leaves(result):
                _check_leaf(nest, leaf, views)
            if host.is_constant(result):
                known[key] = result
        return result

    given = [_argument(nest, arg, tensors) for arg in (*args, *kwargs.values())]
    is_direct = not kwargs and all(type(host.sample(arg)) is not np.ndarray for arg in given)
    is_library = str(getattr(function, "__module__", "")).startswith("scipy")
    state: Any = np.random.get_state(legacy=True) if is_library else ()
    run = once_for_each_tensor if views else function if is_direct else once
    try:
        result = (host.catchable if run is function else host.lanewise)(nest.space, run, *given)
    finally:
        # A few of SciPy's functions draw from NumPy's generator.
        now: Any = np.random.get_state(legacy=True) if is_library else ()
        if drew := not all(map(np.array_equal, state, now)):
            np.random.set_state(state)
    if drew:
        raise Refusal(Reason.RANDOM, function.__name__)
    if isinstance(host.sample(result), Iterator):
        raise Refusal(Reason.ITERABLE, type(host.sample(result)).__name__)
    return cells.computed(nest, result)


def _check_leaf(nest: Nest, leaf: object, given: Sequence[View]) -> None:
    """Looks at part of what a function has made of copies of the given tensors."""
    if isinstance(leaf, torch.Tensor):
        raise Refusal(Reason.CALL, "Python computes with tensors")
    if type(leaf) is str and "tensor(" in leaf and any(members.is_marked(nest, x) for x in given):
        raise Refusal(Reason.EFFECT, "it prints a tensor that has a gradient")
    base = leaf
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(leaf, np.ndarray) and isinstance(base, torch.Tensor):
        leaf.flags.writeable = False
        for view in given:
            _freeze(nest, view)


def _freeze(nest: Nest, view: View) -> list[Buffer]:
    """An array would follow later writes to its tensor, so there must be none."""
    related = values.related(view.buffer)
    for buffer in related:
        if not buffer.frozen:
            nest.change(buffer, "frozen", True)
    return related


def _argument(nest: Nest, value: Value, tensors: plain.Convert) -> Value:
    if value is min or value is max or isinstance(value, np.dtype | re.Pattern | _LEGACY_TYPE):
        return value
    return host.one_type(nest.space, plain.plain(nest, plain.drained(nest, value), tensors))


def _protected(argument: Any) -> Any:
    """The argument with its arrays read-only. A ufunc takes a tuple of them as `out`."""
    if type(argument) is tuple and np.ndarray in map(type, argument):
        return tuple(map(_protected, argument))
    return _read_only(argument) if type(argument) is np.ndarray else argument


def _read_only(array: Array) -> Array:
    """A function that would write to its argument fails on this view, and is left to Python."""
    view = array.view()
    view.flags.writeable = False
    return view


def as_arrays(nest: Nest, tensor: Value, *, force: Value = False) -> Value:
    """`tensor.numpy()`."""
    if type(tensor) is Ragged:
        sizes = extents.shape(nest, tensor)
        for d in [d for d, extent in enumerate(tensor.extents) if extent]:
            tensor = extents.compact(nest, tensor, d)
        padded = as_arrays(nest, tensor.view, force=force)
        return plain.on_host(nest, operator.getitem, padded, tuple(map(slice, sizes)))
    view = memory.view_of(nest, tensor)
    term = memory.read(nest, view)
    if not branches.require_uniform(nest, force) and (term.needs_grad or term.device.type != "cpu"):
        raise Refusal(Reason.RAISES, "RuntimeError")
    related = _freeze(nest, view)
    nest.estimate.op(nest.space.size, False)
    whole = guarded(fetch.tensor(nest, term).numpy, force=True).reshape(-1, *term.shape)
    arrays = [whole[k, ...].copy() for k in range(len(whole))]
    nest.untracked_reads += arrays
    if term.device.type == "cpu" and any(b.outside is not None or b.borrowed for b in related):
        arrays = list(map(_read_only, arrays))
    return cells.computed(nest, host.pack(arrays, term.axes))
