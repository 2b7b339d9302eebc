"""Stand-ins for library functions that take the user's code as an argument and call it.

Each hands the library a callable whose loops are offered to fxfuse. A library function that only
passes a call on needs none: it is listed in `compilers.CALL_FORWARDERS`, and is itself rewritten.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeAlias

from torch.nn.parallel import parallel_apply
from torch.utils.checkpoint import checkpoint

from fxfuse._base import internals, packages, sessions
from fxfuse._base.options import Options
from fxfuse._lift.syntax import source
from fxfuse._ops.spellings import Function

Redirect: TypeAlias = Callable[[Function], Function]

#: The attribute under which a custom Function keeps its twins. It must not outlive them.
_TWINS = "_fxfuse_twins"


def stand_ins(callee: Redirect) -> dict[int, Function]:
    """By the id of each library function. `callee` finds the rewritten form of a callable."""

    def later(function: Function) -> Function:
        session = sessions.current.get()
        return function if session is None else _in_own_session(function, session.options, callee)

    def in_threads(modules: list[Function], /, *args: Any, **kwargs: Any) -> Any:
        wrapped: Any = list(map(later, modules))
        return parallel_apply(wrapped, *args, **kwargs)

    iterators = map, filter, functools.reduce, itertools.starmap
    return {
        **{id(library): _redirecting(library, callee) for library in iterators},
        id(checkpoint): _redirecting(checkpoint, later),
        id(parallel_apply): in_threads,
    }


def _redirecting(library: Function, redirect: Redirect) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if (session := sessions.current.get()) is not None:
            session.iterations += sessions.UNKNOWN_COUNT
        first = [redirect(x) if callable(x) else x for x in args[:1]]
        return library(*first, *args[1:], **kwargs)

    return call


def applying(kind: type, callee: Redirect) -> Any:
    """The stand-in for a custom Function's `apply`."""
    session = sessions.current.get()
    return internals.bound_apply(kind if session is None else _twin(kind, session.options, callee))


def with_closure(step: Function, callee: Redirect) -> Function:
    """The stand-in for an optimizer's `step`, which may take a closure."""
    return _redirecting(step, callee)


def _in_own_session(function: Function, options: Options, callee: Redirect) -> Function:
    """For code that runs in the backward pass or in another thread, outside the present session."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with sessions.Running(sessions.Session(options)):
            return callee(function)(*args, **kwargs)

    return call


def _may_loop(function: Function) -> bool:
    """Whether a function has a loop, or names a function of the user's that might."""
    if type(function) is not FunctionType:
        return False
    if wrapped := vars(function).get("__wrapped__"):
        return _may_loop(wrapped)
    named = map(function.__globals__.get, source.names(function.__code__))
    return not packages.is_library(packages.of(function)) and (
        source.has_loop(function.__code__)
        or function.__closure__ is not None
        or any(type(x) is FunctionType and not packages.is_library(packages.of(x)) for x in named)
    )


def _twin(kind: Any, options: Options, callee: Redirect) -> type:
    """A subclass of a custom Function. autograd looks both halves up on the class by itself."""
    halves = {name: getattr(kind, name) for name in ("forward", "backward")}
    key = options, *halves.values()
    if (twin := vars(kind).get(_TWINS, {}).get(key)) is None:
        members = {
            name: staticmethod(functools.wraps(half)(_in_own_session(half, options, callee)))
            for name, half in halves.items()
            if _may_loop(half)
        }
        if not members:
            return kind  # type: ignore[no-any-return]
        names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        twin = type(kind)(kind.__name__, (kind,), members | names)
        setattr(kind, _TWINS, {key: twin})
    return twin  # type: ignore[no-any-return]
