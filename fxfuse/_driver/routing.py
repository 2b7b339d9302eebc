"""Decides which callables go to Dynamo: those that are heavy and have only short loops.

A call is first run in Python and watched. Dynamo may compile only straight after such a call, for
like arguments. Whenever it would want to compile again, the call is watched again instead.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_flatten

from fxfuse._base import compilers, faults, internals, misreadings, reports, sessions
from fxfuse._base.options import Options
from fxfuse._base.sessions import Session
from fxfuse._driver import graph_backend, watching
from fxfuse._lower import autograd, inductor
from fxfuse._lower.autograd import Argument, GraphFunction

P = ParamSpec("P")
T = TypeVar("T")

#: With fewer bytes of arguments, the guards cost more than Inductor saves on a CPU.
MIN_BYTES = 128 << 10
MAX_COMPILES = 4
#: A submodule that is light, or whose shapes keep changing, is given up on after this many calls.
MAX_WATCHES = 16


class Arguments(NamedTuple):
    """What the user passed to a callable."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def pass_to(self, target: Callable[..., T]) -> T:
        """Makes the call."""
        return target(*self.args, **self.kwargs)

    def leaves(self) -> list[Any]:
        """The values, with the start of two levels of lists, tuples and dicts opened."""
        values = [*self.args, *self.kwargs.values()]
        for _ in range(2):
            values = [part for value in values for part in _opened(value)]
        return values


def _opened(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return itertools.islice(dict.values(value), sessions.LONG + 1)
    return itertools.islice(value, sessions.LONG + 1) if type(value) in (list, tuple) else (value,)


class _Signature(NamedTuple):
    """The shapes of the arguments, and every other number that may be a trip count."""

    shapes: list[torch.Size]
    numbers: list[int]


def _call(target: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return target(*args, **kwargs)


def _are_alike(got: object, want: object) -> bool:
    """Whether two results agree up to rounding. Of an unknown object only the type counts."""
    (ours, shape), (theirs, wanted) = tree_flatten(got), tree_flatten(want)
    return shape == wanted and all(map(_is_alike, ours, theirs))


def _is_alike(got: Any, want: Any) -> bool:
    if type(got) is not type(want):
        return False
    if isinstance(want, torch.Tensor):
        is_close = autograd.is_close(got.detach(), want.detach())
        return is_close and got.requires_grad == want.requires_grad
    return type(want) not in (bool, int, float, str) or repr(got) == repr(want)


def _modules(target: Callable[..., T], arguments: Arguments) -> list[torch.nn.Module]:
    given = getattr(target, "__self__", target), *arguments.leaves()
    # Published models hide `modules` behind an attribute of that name.
    return [m for x in given if isinstance(x, torch.nn.Module) for m in torch.nn.Module.modules(x)]


def _signature(target: Callable[..., T], arguments: Arguments) -> _Signature:
    values = arguments.leaves()
    attributes = [value for m in _modules(target, arguments) for value in vars(m).values()]
    numbers = [x for x in (*values, *attributes) if type(x) is int]
    shapes = [x.shape for x in values if isinstance(x, torch.Tensor) and not x.is_nested]
    return _Signature(shapes, [len(values), *numbers])


def _state(target: Callable[..., T], arguments: Arguments) -> tuple[bytes, list[int]]:
    """What draws and running statistics change. It spares Dynamo a graph that would be refused."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    buffers = [
        buffer
        for module in _modules(target, arguments)
        for _, buffer in torch.nn.Module.named_buffers(module, recurse=False)
        if not torch.nn.parameter.is_lazy(buffer) and not buffer.is_inference()
    ]
    draws = b"".join(generator.get_state().numpy().tobytes() for generator in generators)
    return draws, list(map(internals.version, buffers))


def _is_heavy(arguments: Arguments) -> bool:
    tensors = [
        x
        for x in arguments.leaves()
        if type(x) is torch.Tensor and x.layout is torch.strided and not x.is_nested
    ]
    return (
        any(x.device.type != "cpu" for x in tensors) or sum(x.nbytes for x in tensors) >= MIN_BYTES
    )


class Route(Generic[T]):
    """What has been learnt about one callable. Only a whole model may have `varying` shapes."""

    def __init__(self, varying: bool) -> None:
        self.is_closed = False
        self._varying = varying
        #: The number of the last call that was watched, and its signature.
        self._watched: tuple[int, _Signature] | None = None
        self._iterations: int | None = None
        self._compiled: Callable[..., T] | None = None
        self._compiles = self._watches = 0
        #: Whether the code that has just been traced may run once more, since it changes nothing.
        self._can_repeat = False

    def call(
        self,
        session: Session,
        target: Callable[..., T],
        rewritten: Callable[..., T],
        arguments: Arguments,
    ) -> T:
        """Calls `target` through Dynamo, or else its rewritten copy."""
        if self.is_closed or internals.is_intercepted() or internals.is_checkpointing():
            return arguments.pass_to(rewritten)
        if internals.ambient_state().autocast or internals.has_global_hooks():
            return self._count(session, rewritten, arguments)
        signature = None
        if self._compiled is None or self._watched is not None:
            if not _is_heavy(arguments):
                return self._count(session, rewritten, arguments)
            signature = _signature(target, arguments)
        may_compile = signature is not None and self._is_like_watched(session, signature)
        may_compile = may_compile and compilers.may_compile()
        if (may_compile or self._compiled is not None) and not watching.is_watching():
            try:
                return self._run(session, target, arguments, may_compile)
            except compilers.Recompile:
                self.is_closed = self._compiles >= MAX_COMPILES
            except Exception as error:  # noqa: BLE001 - Python raises it again, where it belongs
                # The graph is pure, and Dynamo changes objects only after it.
                faults.pass_interrupt(error)
                self.is_closed = True
        return self._watch(session, target, rewritten, arguments)

    def _is_like_watched(self, session: Session, signature: _Signature) -> bool:
        if self._watched is None or self._watched[0] == session.number:
            return False
        (shapes, numbers), (before, counts) = signature, self._watched[1]
        return bool(
            numbers == counts and (shapes == before or (self._varying and self._iterations == 0))
        )

    def _run(
        self,
        session: Session,
        target: Callable[..., T],
        arguments: Arguments,
        may_compile: bool,
    ) -> T:
        options = session.options
        session.served += 1
        if self._compiled is None:
            # Dynamo keeps its cache on the code object.
            own = FunctionType(_call.__code__.replace(), globals())
            backend = functools.partial(self._compile, options)
            with compilers.keeping_validation():
                self._compiled = torch.compile(
                    own, backend=backend, fullgraph=True, dynamic=options.dynamic
                )
        if may_compile:
            self._watched, self._compiles, self._can_repeat = None, self._compiles + 1, False
            with (
                reports.compiling(),
                misreadings.guarding_hooks(),
                misreadings.guarding_aliases(),
                misreadings.guarding_lookups(),
                compilers.keeping_validation(),
            ):
                result = self._compiled(target, *arguments.args, **arguments.kwargs)
            if self._can_repeat and not _are_alike(result, arguments.pass_to(target)):
                raise RuntimeError("Dynamo has changed what this code does")
            return result
        with compilers.without_recompiling():
            return self._compiled(target, *arguments.args, **arguments.kwargs)

    def _compile(
        self, options: Options, graph: GraphModule, inputs: Sequence[Argument]
    ) -> GraphFunction:
        # The call that was watched may have taken another path.
        if misreadings.has_misread():
            raise RuntimeError("Dynamo would change what this code does")
        misreadings.guard_dicts()
        self._can_repeat = not misreadings.changes_objects()
        return graph_backend.compile_graph(options, graph, is_optional=True)

    def _count(self, session: Session, rewritten: Callable[..., T], arguments: Arguments) -> T:
        """Runs a call in Python, and closes the route if it is long."""
        before = session.iterations
        result = arguments.pass_to(rewritten)
        self._watches += self._compiled is None and not self._varying
        if session.iterations - before > sessions.LONG or self._watches > MAX_WATCHES:
            self.is_closed, self._compiled = True, None
        return result

    def _watch(
        self,
        session: Session,
        target: Callable[..., T],
        rewritten: Callable[..., T],
        arguments: Arguments,
    ) -> T:
        """Like `_count`. If all goes well, a later call that is like this one may be compiled."""
        if self.is_closed or not watching.can_watch():
            return self._count(session, rewritten, arguments)
        signature, state = _signature(target, arguments), _state(target, arguments)
        before = session.iterations
        with watching.Watch(session):
            result = self._count(session, rewritten, arguments)
        iterations = session.iterations - before
        if self._iterations not in (None, iterations) or _state(target, arguments) != state:
            self.is_closed, self._compiled = True, None
        if not self.is_closed and inductor.can_compile(arguments.leaves()):
            self._watched = session.number, signature
        self._iterations = iterations
        return result


_routes: weakref.WeakKeyDictionary[torch.nn.Module, Route[Any]] = weakref.WeakKeyDictionary()


def for_submodule(module: torch.nn.Module, rewritten: Callable[..., T]) -> Callable[..., T]:
    """What to call for a module beside a long loop."""
    session = sessions.current.get()
    if (
        session is None
        or session.is_script
        or session.options.inductor == "never"
        or type(module).__hash__ is not object.__hash__
    ):
        return rewritten
    if (route := _routes.get(module)) is None:
        route = _routes[module] = Route(varying=False)
        # A single layer of torch's is one kernel already.
        route.is_closed = type(module).__module__.startswith("torch.") and not any(
            True for _ in torch.nn.Module.children(module)
        )
    if route.is_closed:
        return rewritten
    return functools.partial(_routed, route, module, rewritten)


def _routed(
    route: Route[T], module: torch.nn.Module, rewritten: Callable[..., T], /, *args: Any, **kw: Any
) -> T:
    if (session := sessions.current.get()) is None:
        return rewritten(*args, **kw)
    return route.call(session, module, rewritten, Arguments(args, kw))


def clear() -> None:
    """Forgets the routes of submodules."""
    _routes.clear()
