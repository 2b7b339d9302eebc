"""Puts back what a trial call changes: parameters, buffers, gradients, optimizers, random state."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import random
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, TypeAlias

import numpy as np
import torch

from fxfuse._base import packages

_Stateful: TypeAlias = torch.Tensor | torch.nn.Module | torch.optim.Optimizer


def _own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    # Published models override such methods, or hide them behind attributes.
    return dict(torch.nn.Module.named_buffers(module, recurse=False))


def _reachable(roots: Sequence[Any]) -> list[_Stateful]:
    """What has state in these objects, their attributes, closures and the globals they name."""
    seen, unseen = {}, list(roots)
    while unseen:
        if id(item := unseen.pop()) in seen:
            continue
        seen[id(item)] = item
        if not packages.is_library(packages.of(type(item))):
            unseen += getattr(item, "__dict__", {}).values()
        if isinstance(item, torch.nn.Module):
            unseen += [*torch.nn.Module.children(item), *_own_buffers(item).values()]
            unseen += dict(torch.nn.Module.named_parameters(item, recurse=False)).values()
        elif isinstance(item, torch.optim.Optimizer):
            unseen += item.param_groups, item.state
        elif isinstance(item, list | tuple | dict):
            unseen += item.values() if isinstance(item, dict) else item
        elif isinstance(item, MethodType):
            unseen += item.__self__, item.__func__
        elif isinstance(item, functools.partial):
            unseen += item.func, item.args, item.keywords
        elif isinstance(item, FunctionType):
            function = inspect.unwrap(item)
            unseen += [function] if function is not item else _mentioned(item)
    return [x for x in seen.values() if isinstance(x, _Stateful)]


def _mentioned(function: FunctionType) -> list[Any]:
    found = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            found.append(cell.cell_contents)
    return [
        x for x in found if not isinstance(x, FunctionType) or x.__globals__ is function.__globals__
    ]


@contextlib.contextmanager
def unchanged(*roots: Any) -> Iterator[None]:
    """Restores the random generators, and the tensors that can be reached from the roots."""
    found = _reachable(roots)
    tensors = [
        x for x in found if isinstance(x, torch.Tensor) and not torch.nn.parameter.is_lazy(x)
    ]
    grads = [(x, x.grad) for x in tensors if x.is_leaf]
    tensors += [grad for _, grad in grads if grad is not None]
    values = [(x, x.detach().clone()) for x in tensors if x.layout is torch.strided]
    buffers = [
        (m, *pair)
        for m in found
        if isinstance(m, torch.nn.Module)
        for pair in _own_buffers(m).items()
    ]
    states = [
        (x.state, {parameter: copy.copy(own) for parameter, own in x.state.items()})
        for x in found
        if isinstance(x, torch.optim.Optimizer)
    ]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for state, before in states:
            state.clear()
            state.update(before)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        for tensor, value in values:
            if (
                tensor.shape == value.shape
                and not torch.isclose(tensor, value, 0, 0, equal_nan=True).all()
            ):
                tensor.data.copy_(value)
        for tensor, grad in grads:
            tensor.grad = grad
