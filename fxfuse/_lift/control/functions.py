"""Custom autograd Functions. Both halves are captured when `apply` is called.

The forward half becomes ordinary terms with no gradient. The backward half is captured on open
terms, as the step of a recurrence is, and becomes the body of an op that hands on those results.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Container, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fxfuse._base import packages
from fxfuse._base.refusals import Reason, Refusal
from fxfuse._graph.recording import Recording
from fxfuse._lanes import axes as ax
from fxfuse._lanes import terms
from fxfuse._lanes.space import Space
from fxfuse._lanes.terms import Term
from fxfuse._lift.control import steps
from fxfuse._lift.library import torch_polyfills
from fxfuse._lift.state import branches, cells, frames, host, memory, timeline
from fxfuse._lift.state.nest import Mark, Nest
from fxfuse._lift.state.values import LaneChoice, Value, View
from fxfuse._lift.syntax import source
from fxfuse._lower import custom
from fxfuse._lower.plan import plan_for
from fxfuse._ops import table as ops
from fxfuse._ops.call import Call, OperandRef
from fxfuse._ops.lanewise import Lanewise
from fxfuse._ops.properties import Family, Trait


@dataclasses.dataclass(frozen=True)
class _Globals:
    """The constants that a backward half reads from outside."""

    function: Any
    found: tuple[tuple[str, Any], ...]

    def __call__(self) -> bool:
        """Whether each still has its value."""
        return all(frames.look_outside(self.function, n, {}) == x for n, x in self.found)


def _globals(function: FunctionType) -> _Globals:
    """Eager reads them in the backward pass, so anything that could change unseen is refused."""
    seen, found = inspect.getclosurevars(function), []
    # `inspect` does not look into comprehensions and inner functions.
    inner = [source.names(x) for x in function.__code__.co_consts if type(x) is CodeType]
    nested = {n: function.__globals__[n] for x in inner for n in x & function.__globals__.keys()}
    for name, value in sorted({**nested, **seen.globals, **seen.nonlocals}.items()):
        if host.is_constant(value):
            found.append((name, value))
        elif not _is_fixed(value):
            raise Refusal(Reason.CALL, f"{function.__qualname__} reads {name}")
    if "is_grad_enabled" in source.names(function.__code__):
        raise Refusal(Reason.CALL, f"{function.__qualname__} reads the grad mode")
    return _Globals(function, tuple(found))


def _is_fixed(value: object) -> bool:
    """A class counts, since a read of its attributes shows in the heap."""
    if isinstance(value, ModuleType):
        return packages.is_library(packages.of(value))
    is_library = type(value) is FunctionType and packages.is_platform(value)
    return is_library or isinstance(value, BuiltinFunctionType | type)


def apply(nest: Nest, kind: Any, /, *args: Value) -> Value:
    """`kind.apply(*args)`."""
    halves, call = (kind.forward, kind.setup_context, kind.backward), nest.interpreter.call
    if nest.ambient.autocast or not all(type(half) is FunctionType for half in halves):
        raise Refusal(Reason.CALL, kind.__name__)
    takes_context = kind.setup_context is torch.autograd.Function.setup_context
    filler = kind.forward if takes_context else kind.setup_context
    has_grad = nest.grad_enabled and torch.is_grad_enabled()
    if not has_grad and "needs_input_grad" in source.names(filler.__code__):
        # Eager sets these flags under `no_grad` too, where no term has them.
        raise Refusal(Reason.CALL, f"{kind.__name__} reads needs_input_grad under no_grad")
    if not takes_context and (missing := kind.forward.__code__.co_argcount - len(args)) > 0:
        # The defaults count as inputs. If there are too few, the call is refused below.
        args += (kind.forward.__defaults__ or ())[-missing:]
    args = tuple([memory.view_of(nest, x) if memory.is_tensor(nest, x) else x for x in args])
    inputs = {k: memory.read(nest, x) for k, x in enumerate(args) if type(x) is View}
    trained = {k: term for k, term in inputs.items() if term.needs_grad}
    flags = tuple([k in trained for k in range(len(args))])
    context, mark = call(nest, torch_polyfills.Context, (flags,), {}), nest.mark()
    with nest.with_grad(False):
        if takes_context:
            returned = call(nest, kind.forward, (context, *args), {})
        else:
            returned = call(nest, kind.forward, args, {})
            call(nest, kind.setup_context, (context, args, returned), {})
        parts = returned if type(returned) is tuple else (returned,)
        if not all(memory.is_tensor(nest, x) for x in parts):
            raise Refusal(Reason.CALL, f"{kind.__name__} returns more than tensors")
        # Joining the arms of a branch would hide that a saved tensor is a result.
        views = [memory.view_of(nest, branches.pick(nest, x) if trained else x) for x in parts]
        results = [memory.read(nest, view) for view in views]
    _check_writes(nest, mark, kind)
    nest.estimate.op(2 * nest.space.size, bool(trained))
    if trained:
        with _as_outputs(nest, mark, views) as outputs:
            results = _attached(nest, kind, context, results, outputs, trained, len(args))
    made = [memory.fresh(nest, x, [view]) for x, view in zip(results, views, strict=True)]
    for view in made:
        view.buffer.frozen = True
    return tuple(made) if type(returned) is tuple else made[0]


def _check_writes(nest: Nest, since: Mark, kind: type) -> None:
    """Autograd would not see a change of a tensor from before the call."""
    older = {touch.view.buffer for touch in nest.touches[: since.touches]}
    for owner, field, _ in nest.changed(since):
        if field == "term" and (owner in older or owner.outside is not None):
            raise Refusal(Reason.ALIAS, f"{kind.__name__} changes a tensor in place")


def _open(nest: Nest, like: Term | View) -> Term:
    """An input of the backward half. It needs a gradient, so that `no_grad` there detaches it."""
    return Term(terms.State(), (), nest.space.axes, like.shape, like.dtype, like.device, True)


@contextlib.contextmanager
def _as_outputs(nest: Nest, since: Mark, views: Sequence[View]) -> Iterator[list[Term]]:
    """Within the block, each tensor that the forward half has made and returned is an open term.

    A second derivative passes through those very tensors. It stops at their copies, and at what
    the forward half has computed from them.
    """
    outputs, others = [_open(nest, view) for view in views], nest.forwarded
    older = {touch.view.buffer for touch in nest.touches[: since.touches]}
    pairs = [(view, memory.fresh(nest, x)) for view, x in zip(views, outputs, strict=True)]
    made = [x.buffer for x in views if x.buffer not in older and x.buffer.outside is None]
    for buffer in made:
        nest.change(buffer, "frozen", True)
    forward = functools.partial(_in_output, pairs)
    nest.change(nest, "forwarded", others | dict.fromkeys(made, forward))
    try:
        yield outputs
    finally:
        nest.change(nest, "forwarded", others)


def _in_output(pairs: Sequence[tuple[View, View]], view: View, space: Space) -> View:
    """The same elements in an output, or else the whole tensor of which outputs are views."""
    for result, output in pairs:
        if view is result:
            return output
        is_whole = result.entries is None and result.lanes is None and view.lanes is None
        if is_whole and view.buffer is result.buffer:
            return View(output.buffer, view.entries, view.dims, None, view.locked)
    if view.entries is not None or view.lanes is not None:
        raise Refusal(Reason.CALL, "a backward half reads a view that may be part of a result")
    return view


def _attached(
    nest: Nest,
    kind: Any,
    context: Value,
    results: list[Term],
    outputs: list[Term],
    trained: dict[int, Term],
    count: int,
) -> list[Term]:
    lanes, name = nest.space.axes, kind.__name__
    if not all(x.dtype.is_floating_point for x in results):
        raise Refusal(Reason.CALL, f"{name} returns integers")
    grads = [_open(nest, x) for x in results]
    found = _backward(nest, kind, context, grads, count)
    receivers = [k for k in trained if k in found]
    if not receivers or any(found[k].shape != trained[k].shape for k in receivers):
        raise Refusal(Reason.CALL, f"{name} returns no gradient, or one of another shape")
    ends = [terms.cast(found[k], trained[k].dtype) for k in receivers]
    # What follows from a saved result is in the body too, for the sake of second derivatives.
    path = steps.dependent(ends, [*grads, *outputs])
    path = {x: None for x in path if x not in grads and x not in outputs}
    if not all(map(_is_batchable, path)):
        raise Refusal(Reason.CALL, f"{name}.backward has an op that vmap lacks")
    flow = steps.dependent(ends, grads)
    if not all(x in flow or _is_zero(x) for x in ends) or not all(
        _is_linear(x, flow) for x in flow
    ):
        # The graph may hold several copies of a call, each of which sees part of its gradient.
        raise Refusal(Reason.CALL, f"{name}.backward is not linear in its gradients")
    given = [x for x in steps.inputs_of(path, ends) if x not in grads]
    one = steps.Step(lanes)
    one.terms |= {x: steps.stand_in(x, ax.without(x.axes, lanes)) for x in (*grads, *given)}
    if any(one.terms[x].axes for x in given):
        raise Refusal(Reason.CALL, f"{name}.backward has a loop or a branch")
    one.take_over(path, given)
    body, constants = one.body(
        [one.terms[x] for x in (*grads, *given)], [one.terms[x] for x in ends]
    )
    recording = Recording(body.results, given=body.inputs)
    constants += [steps.flat(x, x.axes) for x in recording.tables_after(body.inputs)]
    own = [
        terms.broadcast(x, lanes, x.shape) for x in (*results, *map(trained.get, receivers)) if x
    ]
    others = [x for x in (*given, *constants) if x not in outputs]
    saved = [
        outputs.index(x) if x in outputs else len(own) + others.index(x)
        for x in (*given, *constants)
    ]
    places = tuple(range(len(results), len(own)))
    half = plan_for(recording), tuple(recording.numbers)
    op = custom.Backward(name, *half, len(results), places, tuple(saved), _globals(kind.backward))
    call = Call(op, tuple(map(OperandRef, range(len(own) + len(others)))))
    return [
        terms.apply(call._replace(pick=k), [*own, *others], *x.tensor_type)
        for k, x in enumerate(results)
    ]


def _is_batchable(term: Term) -> bool:
    op = term.op
    if type(op) is terms.Map:
        return type(op.call.function) is not Lanewise
    return isinstance(op, terms.Reshape | terms.Sum | terms.Take)


def _is_zero(term: object) -> bool:
    while type(term) is Term and type(term.op) is terms.Take:
        term = term.args[0]
    if type(term) is Term and type(term.op) is terms.Number:
        term = term.op.value
    if type(term) is Term and type(term.op) is terms.Map and term.op.call.function is torch.full:
        term = term.op.call.bind(term.args)[0][1]
    return type(term) in (int, float) and term == 0


def _is_linear(term: Term, flow: Container[Term]) -> bool:
    """Whether a term is linear in those of its arguments that follow from the gradients."""
    if type(term.op) is not terms.Map:
        return True
    op, (args, kwargs) = term.op.call.op, term.op.call.bind(term.args)
    has_flow = [type(x) is Term and x in flow for x in args]
    if kwargs or not term.dtype.is_floating_point:
        return False
    if op is ops.MUL or op.family is Family.MATMUL:
        return sum(has_flow) == 1
    if op is ops.DIV or op is ops.TO or op in ops.CASTS or op is ops.DETACH:
        return has_flow[0] and sum(has_flow) == 1
    if op is ops.MASKED_FILL:
        return has_flow[0] and _is_zero(args[2])
    addends = [
        x for x in args if not (type(x) is Term and x.dtype is torch.bool and op is ops.WHERE)
    ]
    return Trait.LINEAR in op.traits and all(
        (type(x) is Term and x in flow) or _is_zero(x) for x in addends
    )


def _backward(
    nest: Nest, kind: Any, context: Value, grads: Sequence[Term], count: int
) -> dict[int, Term]:
    """The gradient that the backward half returns for each argument that gets one."""
    mark, heap, expected = nest.mark(), nest.heap, nest.expected
    given = [memory.fresh(nest, x) for x in grads]
    for view in given:
        # Autograd may hand the same tensor to other ops, which would see a change of it.
        view.buffer.frozen = True
    nest.open_states += 1
    try:
        with nest.with_grad(True), host.uncatchable():
            returned = nest.interpreter.call(nest, kind.backward, (context, *given), {})
            parts = returned if type(returned) is tuple else (returned,)
            parts = tuple([branches.pick(nest, x) for x in parts])
            is_valid = len(parts) >= count and all(x is None for x in parts[count:])
            if not is_valid or not all(x is None or memory.is_tensor(nest, x) for x in parts):
                raise Refusal(Reason.RAISES, "RuntimeError")
            numbered = [(k, x) for k, x in enumerate(parts) if x is not None]
            found = {k: memory.read(nest, memory.view_of(nest, x)) for k, x in numbered}
    finally:
        nest.open_states -= 1
    _check_writes(nest, mark, kind)
    if nest.expected is not expected:
        raise Refusal(Reason.CALL, f"{kind.__name__}.backward checks a tensor")
    # Eager's backward would see a later change of what it reads.
    for touch in nest.touches[mark.touches :]:
        nest.change(touch.view.buffer, "frozen", True)
    is_private = all(cells.is_made(nest, x.cell.owner) for x in heap.loads[mark.heap.loads :])
    if not is_private or heap.mark()._replace(loads=0) != mark.heap._replace(loads=0):
        raise Refusal(Reason.CALL, f"{kind.__name__}.backward has an effect, or reads an object")
    names = {x.cell.name for x in heap.loads[mark.heap.loads :]}
    own = timeline.id_set(heap, context)
    for store in heap.stores:
        if store.cell.name in names and not own.isdisjoint(timeline.id_set(heap, store.cell.owner)):
            if not _stays(store.value):
                raise Refusal(Reason.CALL, f"{kind.__name__}.backward reads ctx.{store.cell.name}")
    return found


def _stays(value: Value) -> bool:
    """Whether a value on `ctx` cannot change before backward, as a list or an array could."""
    if isinstance(value, tuple | LaneChoice):
        return all(map(_stays, value.options if type(value) is LaneChoice else value))
    return all(
        isinstance(x, View | torch.Tensor)
        or host.is_constant(x)
        or _is_fixed(x)
        or (isinstance(x, tuple) and _stays(x))
        for x in host.distinct(value)
    )
