"""Runs a lowered graph through Inductor where that pays, without giving up eager's meaning."""

from __future__ import annotations

import functools
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from fxfuse._base import artifacts, compilers, faults, internals, reports
from fxfuse._base.artifacts import Tracer
from fxfuse._base.options import Options
from fxfuse._lower import autograd, halves
from fxfuse._lower.autograd import Argument, Compiled, Forward, Gradients, GraphFunction
from fxfuse._lower.timing import Timing

Tensor = torch.Tensor

#: Enough for fixed and varying sizes, with and without gradients. A few ops pin their sizes.
MAX_COMPILES = 6
MAX_SIGNATURES = 1024
MISCOMPILED = "Inductor's result differs from eager's, so a graph runs uncompiled"

has_cpp_compiler = functools.cache(compilers.has_cpp_compiler)
#: torch's tracers keep global state.
compiling = threading.RLock()


class Rejected(Exception):
    """Compiled code cannot take these values, so the plain graph has to."""


def can_compile(values: Iterable[object]) -> bool:
    """False, with one warning, if these tensors need a C++ compiler and there is none."""
    devices = {value.device.type for value in values if isinstance(value, Tensor)}
    if (devices and "cpu" not in devices) or has_cpp_compiler():
        return True
    faults.warn_once("compiler", "no C++ compiler was found, so graphs run uncompiled")
    return False


class _Variant(NamedTuple):
    kinds: Hashable
    fits: Callable[[Sequence[int]], bool]
    compiled: Compiled


class Compiler(Timing):
    """Decides on each call whether one pure graph runs compiled.

    The first compilation is for exactly the sizes at hand. A size that has been seen to change is
    symbolic from then on.
    """

    def __init__(self, module: GraphModule, has_half_precision: bool) -> None:
        super().__init__()
        self.module, self._has_half_precision = module, has_half_precision
        self._variants: list[_Variant] = []
        self._by_signature: dict[Hashable, Compiled] = {}
        self._first_numbers: Sequence[int] | None = None
        self._varying: set[int] = set()
        self.plain: GraphFunction = module.forward

    def run(
        self, arguments: Sequence[Argument], options: Options, compares: bool = True
    ) -> Sequence[Tensor]:
        """The outputs. Without `compares`, the plain graph is too large to run beside new code."""
        outputs = self.attempt(arguments, options, compares)
        return self.plain(*arguments) if outputs is None else outputs

    def attempt(
        self, arguments: Sequence[Argument], options: Options, compares: bool = True
    ) -> Sequence[Tensor] | None:
        """Like `run`, but None where that would run the plain graph."""
        key = (
            artifacts.target_for(options.mode),
            torch.is_grad_enabled(),
            *map(signature, arguments),
        )
        if (compiled := self._by_signature.get(key)) is None:
            self._note_sizes(arguments)
        if not self.is_due(options) or (compiled is None and not can_compile(arguments)):
            return None
        try:
            if compiled is None:
                with compiling:
                    compiled = self._variant_for(arguments, options, compares)
                if compiled is None:
                    return None
                if len(self._by_signature) < MAX_SIGNATURES:
                    self._by_signature[key] = compiled
            return autograd.call(compiled, self.plain, arguments)
        except (Rejected, halves.Unsuitable) as raised:
            self.has_failed |= type(raised) is halves.Unsuitable
            return None
        except Exception as error:  # noqa: BLE001 - Inductor raises errors of every kind
            faults.pass_interrupt(error)
            # An error that the plain graph raises too comes from the user's data.
            outputs = self.plain(*arguments)
            self.has_failed = True
            faults.survive(error, "inductor", "Inductor failed, so a graph runs uncompiled")
            return outputs

    def is_ready(self, options: Options) -> bool:
        """Whether the graph has compiled code, or would get some now."""
        return self.is_due(options) and (bool(self._variants) or self.has_earned(options))

    def _note_sizes(self, arguments: Sequence[Argument]) -> None:
        numbers = artifacts.numbers_of(arguments)
        self._first_numbers = self._first_numbers or numbers
        pairs = enumerate(zip(numbers, self._first_numbers, strict=False))
        self._varying |= {k for k, (now, first) in pairs if now != first}

    def _variant_for(
        self, arguments: Sequence[Argument], options: Options, compares: bool
    ) -> Compiled | None:
        kinds = (artifacts.target_for(options.mode), *map(_kind, arguments))
        numbers = artifacts.numbers_of(arguments)
        for variant in self._variants:
            if variant.kinds == kinds and variant.fits(numbers):
                return variant.compiled
        if len(self._variants) >= MAX_COMPILES or (compares and not self.has_earned(options)):
            return None
        self.spend()
        start, settings = (
            time.perf_counter(),
            artifacts.settings_for(options.mode, self._has_half_precision),
        )
        varying = {None: self._varying, True: range(len(numbers)), False: ()}[options.dynamic]
        with artifacts.tracing_with(settings):
            tracer = Tracer(arguments, varying)
            compiled = _Artifacts(tracer, self.module, arguments, settings)
        reports.add_time("compile_seconds", start)
        if compares:
            fast = functools.partial(_called, compiled, self.plain)
            if not autograd.agree(fast, self.plain, arguments):
                faults.warn_once("miscompiled", MISCOMPILED)
                self.has_failed = True
                return None
        self._variants.append(_Variant(kinds, tracer.guard(), compiled))
        return compiled


def _called(compiled: Compiled, plain: GraphFunction, *arguments: Argument) -> Sequence[Tensor]:
    return autograd.call(compiled, plain, arguments)


def signature(x: Argument) -> Hashable:
    """All that compiled code takes for granted about an argument."""
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.requires_grad, x.dtype, x.device, internals.is_lazy(x)
    return "float" if type(x) is float else x


def _kind(x: Argument) -> Hashable:
    if not isinstance(x, Tensor):
        return type(x).__name__
    if internals.is_lazy(x):
        raise Rejected
    return x.dim(), x.dtype, x.device, x.requires_grad and torch.is_grad_enabled()


def gradients_wanted(arguments: Sequence[Argument]) -> list[bool]:
    """For each argument, whether autograd is to record what is done with it."""
    return [torch.is_grad_enabled() and autograd.needs_grad(x) for x in arguments]


def kernel_inputs(
    arguments: Sequence[Argument], floats: Sequence[int], borrowed: Iterable[int]
) -> list[Any]:
    """The arguments as compiled code takes them.

    The compiled backward may recompute from an argument that eager would not have kept, and that
    the user is therefore free to change before it runs. So it gets a copy. Leaves that are being
    trained are spared that cost: a change to one raises autograd's usual error.
    """
    given: list[Any] = list(arguments)
    device = artifacts.device_for_floats(arguments) if floats else None
    for k in floats:
        given[k] = torch.scalar_tensor(given[k], dtype=torch.float64, device=device)
    for k in borrowed:
        base = internals.root(x := given[k])
        if not (base.is_leaf and base.requires_grad) and (copy := x.clone()).stride() == x.stride():
            given[k] = copy
    return given


def go_apart(arguments: Sequence[Argument], reaches: Sequence[Set[int]]) -> bool:
    """Whether it would show that one autograd node joins outputs which eager keeps apart.

    `reaches` has, for each argument, the outputs from which a gradient comes to it. The backward
    pass of one output would free the graph behind another, and call a hook there.
    """
    trained = set[int]().union(*reaches)
    pairs = [
        (x, o) for x, o in zip(arguments, reaches, strict=False) if isinstance(x, Tensor) and o
    ]
    if any(outputs != trained and _is_observed(x) for x, outputs in pairs):
        return True
    behind = [outputs for x, outputs in pairs if x.grad_fn is not None]
    graphs = [{n for n, outputs in enumerate(behind) if k in outputs} for k in trained]
    return any((a or b) and a.isdisjoint(b) for a, b in itertools.combinations(graphs, 2))


def _is_observed(x: Tensor) -> bool:
    """A custom Function would turn the gradient that it does not get into zeros."""
    is_custom = isinstance(x.grad_fn, torch.autograd.function.BackwardCFunction)
    return is_custom or internals.is_watched(x) or internals.is_watched(internals.root(x))


class _Artifacts:
    """Inductor's code for both halves of a graph."""

    def __init__(
        self,
        tracer: Tracer,
        module: GraphModule,
        arguments: Sequence[Argument],
        settings: Mapping[str, object],
    ) -> None:
        floats = [type(x) is float for x in arguments]
        self._floats = [k for k, is_float in enumerate(floats) if is_float]
        self._halves = both = halves.split(tracer, module, floats, gradients_wanted(arguments))
        self._has_branches = len({outputs for outputs in both.reaches if outputs}) > 1
        self._forward = tracer.compile(both.forward, settings)
        self._backward = both.backward and tracer.compile(both.backward, settings)

    def __call__(self, arguments: Sequence[Argument]) -> Forward:
        both = self._halves
        if self._has_branches and go_apart(arguments, both.reaches):
            raise Rejected
        given = kernel_inputs(arguments, self._floats, both.borrowed)
        # A view that Inductor makes has a version counter of its own, so its base is saved too.
        kept = [given[k] for k in both.kept]
        results, count = self._forward(given), len(both.differentiable)
        if both.flags and results[count]:
            raise Rejected
        outputs, rest = results[:count], results[count + both.flags :]
        if self._backward is None:
            return Forward(outputs, both.differentiable)
        saved = [x for x in rest if isinstance(x, Tensor)]
        types = [(x.shape, x.dtype, x.device) for x in outputs]
        backward = functools.partial(self._gradients, rest[len(saved) :], types)
        return Forward(outputs, both.differentiable, saved + kept, backward)

    def _gradients(
        self,
        sizes: Sequence[int],
        types: Sequence[tuple[torch.Size, torch.dtype, torch.device]],
        saved: Sequence[Tensor],
        grads: Gradients,
    ) -> Gradients | None:
        assert self._backward is not None
        both, tangents = self._halves, []
        for grad, (shape, dtype, device), needed in zip(
            grads, types, both.differentiable, strict=True
        ):
            if needed:
                zeros = functools.partial(torch.zeros, shape, dtype=dtype, device=device)
                tangents.append(zeros() if grad is None else grad.contiguous())
        found = self._backward([*sizes, *saved[: len(saved) - len(both.kept)], *tangents])
        used = {k for k, grad in enumerate(grads) if grad is not None}
        if len(used) == len(tangents):
            return found
        found = [x if used & mine else None for x, mine in zip(found, both.reaches, strict=True)]
        return found if autograd.are_finite(found) else None
