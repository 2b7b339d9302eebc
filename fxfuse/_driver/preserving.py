"""Puts back what a trial call changes: parameters, buffers, gradients, optimizers, random state."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from fxfuse._base import packages
from fxfuse._lift.syntax import source


def _own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    # Published models override such methods, or hide them behind attributes.
    return dict(torch.nn.Module.named_buffers(module, recurse=False))


def _reachable(roots: Sequence[Any]) -> list[Any]:
    """These objects, their attributes, methods and closures, and the globals that they name."""
    seen, unseen = {}, list(roots)
    while unseen:
        if id(item := unseen.pop()) in seen:
            continue
        seen[id(item)] = item
        if _is_users(type(item)) or isinstance(item, LRScheduler):
            unseen += *getattr(item, "__dict__", {}).values(), *_methods(type(item))
        if isinstance(item, torch.nn.Module):
            unseen += [*torch.nn.Module.children(item), *_own_buffers(item).values()]
            unseen += dict(torch.nn.Module.named_parameters(item, recurse=False)).values()
        elif isinstance(item, torch.optim.Optimizer):
            unseen += item.param_groups, item.state
        elif isinstance(item, list | tuple | dict):
            unseen += dict.values(item) if isinstance(item, dict) else item
        elif isinstance(item, MethodType):
            unseen += item.__self__, item.__func__
        elif isinstance(item, functools.partial):
            unseen += item.func, item.args, item.keywords
        elif isinstance(item, FunctionType):
            function = inspect.unwrap(item)
            unseen += [function] if function is not item else _mentioned(item)
    return list(seen.values())


def _is_users(kind: type) -> bool:
    return not packages.is_library(packages.of(kind))


def _methods(kind: type) -> list[FunctionType]:
    members = [x for base in filter(_is_users, kind.__mro__) for x in vars(base).values()]
    return [x for x in members if type(x) is FunctionType]


def _mentioned(function: FunctionType) -> list[Any]:
    found = [function.__globals__.get(name) for name in source.names(function.__code__)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            found.append(cell.cell_contents)
    return [
        x for x in found if not isinstance(x, FunctionType) or x.__globals__ is function.__globals__
    ]


def _keep_entries(table: dict[Any, Any], undo: contextlib.ExitStack) -> None:
    undo.callback(table.update, dict(table))
    undo.callback(table.clear)


def _keep(item: Any, undo: contextlib.ExitStack) -> None:
    """Arranges to put back an object's own state, apart from the values in its tensors."""
    if isinstance(item, torch.nn.Module):
        for name, buffer in _own_buffers(item).items():
            undo.callback(setattr, item, name, buffer)
    elif isinstance(item, torch.optim.Optimizer):
        for table in (item.state, *item.state.values(), *item.param_groups):
            _keep_entries(table, undo)
    elif isinstance(item, LRScheduler):
        _keep_entries(vars(item), undo)
    elif isinstance(item, torch.Generator | np.random.RandomState):
        undo.callback(item.set_state, item.get_state())  # type: ignore[arg-type]
    elif isinstance(item, np.random.Generator):
        undo.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
    elif type(item) is random.Random:
        undo.callback(item.setstate, item.getstate())


@contextlib.contextmanager
def unchanged(*roots: Any) -> Iterator[None]:
    """Restores the global random generators, and the state that can be reached from the roots."""
    found = _reachable(roots)
    tensors = [
        x for x in found if isinstance(x, torch.Tensor) and not torch.nn.parameter.is_lazy(x)
    ]
    grads = [(x, x.grad) for x in tensors if x.is_leaf]
    tensors += [grad for _, grad in grads if grad is not None]
    values = [(x, x.detach().clone()) for x in tensors if x.layout is torch.strided]
    devices = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    try:
        with torch.random.fork_rng(devices), contextlib.ExitStack() as undo:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            for item in found:
                _keep(item, undo)
            yield
    finally:
        for tensor, value in values:
            if (
                tensor.shape == value.shape
                and not torch.isclose(tensor, value, 0, 0, equal_nan=True).all()
            ):
                tensor.data.copy_(value)
        for tensor, grad in grads:
            tensor.grad = grad
