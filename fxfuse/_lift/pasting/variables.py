"""What a loop's variables held when it was reached, without a hold on the user's objects."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from fxfuse._base import packages
from fxfuse._lift.state import lookup
from fxfuse._lift.state.values import UNBOUND

_DATA = (torch.Tensor, np.ndarray, list, tuple, int, float)


class Variables:
    """A variable goes by the expression that reads it, such as `self.proj.weight`."""

    def __init__(self, found: Iterable[tuple[str, Any, Sequence[str]]]) -> None:
        #: Numbers and indices are copied. Any other tensor is left with its shape alone.
        self.values: dict[str, Any] = {}
        #: The variable for each tensor, and for each list of tensors, by their ids.
        self.names: dict[int | tuple[int, ...], str] = {}
        #: The variables that held the same tensor as one of `names`, with that one.
        self.aliases: dict[str, str] = {}
        #: Whether the loop can reach Python code of the user's, whose numbers are not in sight.
        self.has_helpers = False
        for name, value, path in found:
            for step in path:
                if isinstance(value, _DATA) or value is UNBOUND:
                    break
                is_module = isinstance(value, ModuleType)
                name, owner = f"{name}.{step}", value
                value = getattr(owner, step, UNBOUND) if is_module else lookup.stored(owner, step)
                self._note_code(lookup.on_class(type(owner).__mro__, step))
                if is_module and not isinstance(value, ModuleType):
                    self._note_code(value)
                    value = UNBOUND
            self._add(name, value)

    def _note_code(self, value: object) -> None:
        value = value.__func__ if isinstance(value, MethodType) else value
        value = value.fget if isinstance(value, property) else value
        if isinstance(value, FunctionType):
            self.has_helpers |= not packages.is_library(packages.of(value))

    def _name(self, key: int | tuple[int, ...], name: str) -> None:
        if (first := self.names.setdefault(key, name)) != name:
            self.aliases[name] = first

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, torch.nn.Module):
            for module in value.modules():
                self._note_code(type(module).forward)
            for own, tensor in (*value.named_parameters(), *value.named_buffers()):
                steps = [f"[{x}]" if x.isdigit() else f".{x}" for x in own.split(".")]
                self._add(name + "".join(steps), tensor)
        elif isinstance(value, torch.Tensor):
            self._name(id(value), name)
            self.values[name] = _kept(value)
        elif type(value) in (list, tuple) and value and all(map(torch.is_tensor, value)):
            self._name(tuple(map(id, value)), name)
            self.values[name] = [_blank(x) for x in value]
        elif type(value) in (int, float) or _is_numeric(value):
            self.values[name] = copy.deepcopy(value)
        else:
            self._note_code(value)
            self._note_code(lookup.on_class(type(value).__mro__, "__call__"))


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    is_index = tensor.dtype in (torch.int64, torch.int32) and tensor.layout is torch.strided
    return tensor.to("cpu", copy=True) if is_index and not tensor.is_meta else _blank(tensor)


def _is_numeric(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "if"
    if type(value) is not list and type(value) is not tuple:
        return False
    return bool(value) and all(type(x) in (int, float) or _is_numeric(x) for x in value)


def is_data(value: object) -> bool:
    """Whether the elements of a kept value are known."""
    return not value.is_meta if isinstance(value, torch.Tensor) else _is_numeric(value)


def sizes_of(name: str, value: Any) -> list[tuple[str, int]]:
    """An expression for each size of a kept value, with the size. A list counts as its stack."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return [
            (f"{name}.shape[{d}]" if d else f"len({name})", n) for d, n in enumerate(value.shape)
        ]
    if isinstance(value, list | tuple):
        return [(f"len({name})", len(value)), *sizes_of(f"{name}[0]", value[0])]
    return []
