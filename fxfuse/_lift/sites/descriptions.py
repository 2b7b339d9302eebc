"""Describes all that a capture could read from outside, so that equal keys mean equal captures.

The description follows the user's functions, classes and instances, but only into the attributes
whose names occur in code that it has reached. It holds no instance and no tensor: those become
`Objects`, in an order that the key fixes. Elements of tensors and lists are left to the read log.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import gc
import inspect
import marshal
import operator
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from fxfuse._base import internals, packages
from fxfuse._deferred import stacked_items
from fxfuse._lift.library import builtin, iterators, pure
from fxfuse._lift.state import frames, host, lookup, sequences
from fxfuse._lift.state.read_log import NUMBERS, Objects
from fxfuse._lift.state.values import UNBOUND, Combination, Value
from fxfuse._lift.syntax import source
from fxfuse._lift.syntax.facts import chains, facts_of

#: A description gives up beyond this many bytes of plain data, or functions and instances.
MAX_CONTENTS, MAX_REACHED = 256 << 10, 4096
#: A longer list is left out of it.
MAX_ITEMS = 4096
_KIND = operator.attrgetter("__class__", "shape", "dtype", "device", "requires_grad")
_SIMPLE = frozenset({int, bool, str, range, type(None), torch.dtype, torch.device, torch.Size})
_NESTED = frozenset({list, tuple, dict})
_FUNCTIONS = (BuiltinFunctionType, FunctionType, np.ufunc, type(np.sum))
_PARAMETERS = (torch.nn.ParameterList, torch.nn.ParameterDict)
#: What every module holds. Its hooks are described by whether there are any.
_OF_MODULES = frozenset(vars(torch.nn.Module())) - {"training"}
#: Code that mentions one of these may read an attribute without naming it.
_REFLECTIVE = _OF_MODULES.union(
    "getattr hasattr vars __dict__ __getattr__ attrgetter methodcaller".split(),
    {*dir(torch.nn.Module)} - {*dir(torch.Tensor), "forward", "apply"},
)
_UNREAD = frozenset("__module__ __doc__ __dict__ __weakref__ __annotations__ __init__".split())

Key: TypeAlias = tuple[Hashable, ...]
Chain: TypeAlias = tuple[Value, Sequence[str]]


class Opaque(Exception):
    """A value cannot be described well enough to stand in a key."""


class Contents(bytes):
    """Nested lists, dicts, strings and numbers, by value."""


class Elements(Contents):
    """The bytes of an array."""


def _contents(value: Any) -> Contents | None:
    try:
        contents = Contents(marshal.dumps(value, 2))
    except ValueError:
        return None
    if len(contents) > MAX_CONTENTS:
        raise Opaque
    return contents


def is_exact(contents: Contents) -> bool:
    """Arrays and NumPy scalars are written as mere bytes, and a set is written in another order."""
    unseen = [] if type(contents) is Elements else [marshal.loads(contents)]
    while unseen:
        item = unseen.pop()
        if isinstance(item, bytes | set | frozenset):
            return False
        if isinstance(item, list | tuple | dict):
            parts = [*item, *item.values()] if isinstance(item, dict) else item
            unseen += () if NUMBERS.issuperset(map(type, parts)) else parts
    return True


def contents_in(key: Key) -> list[Contents]:
    nested = [found for part in key if type(part) is tuple for found in contents_in(part)]
    return nested + [part for part in key if isinstance(part, Contents)]


def _describe_tensor(tensor: torch.Tensor, objects: Objects) -> Key:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Opaque
    return (
        objects.add(tensor),
        type(tensor),
        tensor.shape,
        tensor.dtype,
        tensor.stride(),
        tensor.device,
        tensor.requires_grad,
    )


def _describe_array(array: Any, objects: Objects) -> Key:
    """NumPy's arrays and numbers go by value."""
    if array.dtype.hasobject or array.nbytes > MAX_CONTENTS:
        raise Opaque
    place = (objects.add(array), array.flags.writeable) if type(array) is np.ndarray else ()
    return *place, array.dtype, array.shape, array.strides, Elements(array.tobytes())


def _describe_alike(tensors: list[torch.Tensor], objects: Objects) -> Key | None:
    """A list of tensors of one kind, which is quick to describe however long it is."""
    if any(x.layout is not torch.strided or x.is_nested for x in tensors):
        return None
    if len(kinds := {(*_KIND(x), x.stride()) for x in tensors}) > 1:
        return None
    objects.keyed.add(id(tensors))
    return objects.add(tensors), kinds.pop(), *map(objects.add, tensors)


def _is_fixed(function: Any) -> bool:
    """Whether what a call does depends on its arguments alone."""
    if function in builtin.RULES or function in iterators.COMBINERS:
        return True
    if internals.is_tensor_op(function) or pure.is_function(function):
        return True
    is_torch = str(getattr(function, "__module__", "")).partition(".")[0] == "torch"
    if isinstance(function, type):
        return is_torch or function.__module__ == "builtins"
    return is_torch and type(function) is FunctionType and not function.__closure__


class _Mentions(NamedTuple):
    """The variables from outside that a function reads, and all attributes that it names."""

    chains: Sequence[tuple[str, Sequence[str]]]
    names: frozenset[str]


def _find_mentions(function: FunctionType) -> _Mentions | None:
    if (facts := facts_of(function)) is None:
        return None
    names = source.names(function.__code__)
    outside = names.union(function.__code__.co_freevars) - {"__class__"}
    return _Mentions([chain for chain in chains(facts.body) if chain[0] in outside], names)


_mentions = source.CodeCache(_find_mentions)


def _is_library(kind: type) -> bool:
    return packages.is_library(packages.of(kind))


def _is_generated(kind: type, member: object) -> bool:
    """The methods that `dataclass` writes use only the fields, which are described anyway."""
    if type(member) is not FunctionType or not dataclasses.is_dataclass(kind):
        return False
    return bool(inspect.unwrap(member).__code__.co_filename == "<string>")


class _Coverage(NamedTuple):
    """What a description has come to. It holds ids, and so keeps nothing alive."""

    walked: Container[tuple[int, str]]
    reached: Container[int]
    unnamed: Container[str]

    def covers(self, owner: Any, name: str) -> bool:
        """Whether the key would change with this attribute, or for a function with its code."""
        kind = type(owner)
        if (id(owner), name) in self.walked:
            return True
        if id(owner) in self.reached:
            return name not in self.unnamed
        if kind is FunctionType:
            return packages.is_platform(owner)
        if issubclass(kind, ModuleType):
            return packages.is_library(packages.of(owner))
        # A library's other objects are in the key by value, or are made from what is.
        return _is_library(owner if issubclass(kind, type) else kind)


class _Description:
    def __init__(self, objects: Objects) -> None:
        self._objects, self.count = objects, 0
        #: The number of each function, class and instance that has been reached, by its id.
        self._reached: dict[int, int] = {}
        self._names = {"forward"}
        #: The attributes that no code has been seen to name so far, with the number of the owner.
        self._unnamed: list[tuple[int, str, Any]] = []
        #: The attributes through which a chain has passed, by the id of the owner and the name.
        self._walked: set[tuple[int, str]] = set()
        #: The lists and dicts that are described by their `Contents`.
        self._by_value: list[Any] = []

    def whole(self, roots: Iterable[Chain]) -> Key:
        parts = [self._chain(*root) for root in roots]
        while self._unnamed:
            waiting, self._unnamed = self._unnamed, []
            takes_all = not self._names.isdisjoint(_REFLECTIVE)
            named = [x for x in waiting if takes_all or x[1] in self._names]
            if not named:
                self._unnamed = waiting
                break
            self._unnamed = [x for x in waiting if not (takes_all or x[1] in self._names)]
            parts += [(owner, name, self._value(value)) for owner, name, value in named]
        unnamed = {name for _, name, _ in self._unnamed}
        self._objects.covers = _Coverage(self._walked, self._reached, unnamed).covers
        return *parts, self._shared()

    def _shared(self) -> Key:
        """Where in those `Contents` lies a container that is also one of the objects.

        After `row = table[0]`, a program reaches `table[0]` through `row`. So it does not serve
        for a call with the same table in which `row` is `table[1]`.
        """
        level, inner, objects = self._by_value, list[Any](), self._objects
        while level := [x for x in gc.get_referents(*level) if type(x) in _NESTED]:
            inner += level
        return tuple([(k, objects.add(x)) for k, x in enumerate(inner) if x in objects])

    def _contents(self, container: Any) -> Contents | None:
        if contents := _contents(container):
            self._by_value.append(container)
        return contents

    def _chain(self, value: Value, names: Sequence[str]) -> Hashable:
        """The end of a chain of attributes, or the object from which it goes on by running code."""
        self._names.update(names)
        owners: list[object] = []
        for name in names:
            kind: type = type(value)
            if (
                kind in internals.PLAIN_TENSORS
                or kind in _SIMPLE
                or kind in (list, dict)
                or value is UNBOUND
            ):
                break
            is_module = issubclass(kind, ModuleType)
            found = vars(value).get(name, UNBOUND) if is_module else lookup.stored(value, name)
            if found is UNBOUND:
                break
            self._walked.add((id(value), name))
            # The loop may store into an object on the way.
            owners += [] if is_module else [(kind, self._objects.add(value))]
            value = found
        owners.append(self._value(value))
        return tuple(owners)

    def _value(self, value: Any) -> Hashable:
        kind, objects = type(value), self._objects
        self.count += 1
        if kind in _SIMPLE:
            return kind.__name__, (value.start, value.stop, value.step) if kind is range else value
        if kind in internals.PLAIN_TENSORS:
            return _describe_tensor(value, objects)
        if kind is float:
            return float.hex(value)
        if kind is list:
            types = frozenset(map(type, value))
            if types <= NUMBERS:
                return objects.add(value), len(value), types
            if types <= internals.PLAIN_TENSORS and len(value) <= MAX_ITEMS:
                return _describe_alike(value, objects) or self._items(value)
            return self._contents(value) or self._items(value)
        if kind is dict and (contents := self._contents(value)):
            return objects.add(value), contents
        if kind in host.MAPPINGS and len(value) <= MAX_ITEMS and not getattr(value, "__dict__", ()):
            held = getattr(value, "default_factory", None), *value.items()
            return kind.__name__, self._once(value, lambda: self._value(held))
        if kind in sequences.VIEWS:
            return kind.__name__, self._value(gc.get_referents(value)[0])
        if kind is np.ndarray or (kind in host.ATOMS and issubclass(kind, np.generic)):
            return _describe_array(value, objects)
        if kind is weakref.ref:
            return "weak", self._value(value())
        if kind is tuple:
            return kind, *map(self._value, value)
        if kind is Combination:
            return value.target, self._value((value.args, *value.kwargs.items()))
        if value is UNBOUND or kind is complex or issubclass(kind, np.dtype):
            return (value if value is UNBOUND else repr(value),)
        if kind in _FUNCTIONS or issubclass(kind, type):
            if _is_fixed(value):
                self._names.add(value.__name__)
                return (value,)
        return self._composite(value)

    def _once(self, container: Any, describe: Callable[[], Hashable]) -> Hashable:
        """A container may hold itself."""
        is_new = container not in self._objects
        return self._objects.add(container), describe() if is_new else None

    def _items(self, items: list[Any]) -> Hashable:
        """Any other list. If it is too long to describe, reading it rules out a replay."""
        if len(items) > MAX_ITEMS or stacked_items.are_in(items):
            return self._objects.add(items)
        self._objects.keyed.add(id(items))
        return self._once(items, lambda: tuple(map(self._value, items)))

    def _composite(self, value: Any) -> Hashable:
        kind = type(value)
        if kind is MethodType:
            return kind.__name__, self._value((value.__func__, value.__self__))
        if kind in (staticmethod, classmethod):
            return kind.__name__, self._value(value.__func__)
        if kind is property:
            return kind.__name__, self._value((value.fget, value.fset))
        if kind is functools.partial:
            return kind.__name__, self._value((value.func, value.args, *value.keywords.items()))
        if id(value) in self._reached:
            return "again", self._reached[id(value)]
        if len(self._reached) > MAX_REACHED:
            raise Opaque
        number = self._reached[id(value)] = len(self._reached)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            self._names.add("__init__")
            return self._class(number, value)
        return self._instance(number, value)

    def _function(self, function: FunctionType) -> Hashable:
        if packages.is_platform(function) or (mentions := _mentions(function)) is None:
            raise Opaque
        self._names |= mentions.names
        read = [
            self._chain(frames.look_outside(function, x, {}), path) for x, path in mentions.chains
        ]
        named = (*(function.__kwdefaults__ or {}).items(), *vars(function).items())
        return function.__code__, self._value((function.__defaults__, named)), *read

    def _class(self, number: int, kind: type) -> Hashable:
        """A library's own code may call any special method, and any method that it has itself.

        One of torch's layers may also read any property or constant that a subclass gives it.
        """
        bases = [base for base in kind.__mro__ if _is_library(base)]
        if issubclass(kind, enum.Enum) or not all(map(_is_fixed, bases)):
            raise Opaque
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        makers = [x.default_factory for x in fields if x.default_factory is not dataclasses.MISSING]
        parts: list[object] = [kind, *map(self._value, makers)]
        if not _is_library(type(kind)):
            parts.append(self._value(type(kind)))
        layers = [base for base in bases if base not in (object, torch.nn.Module)]
        # The user may replace a method of one of torch's layers.
        methods = [x for base in layers for x in vars(base).values() if type(x) is FunctionType]
        parts += [x if packages.is_platform(x) else self._value(x) for x in methods]
        for base in [base for base in kind.__mro__ if base not in bases]:
            for name, value in vars(base).items():
                is_called = name.endswith("__") or any(name in vars(x) for x in bases)
                is_data = layers and not callable(value) and not name.endswith("__")
                if _is_generated(base, value):
                    parts.append((name, value))
                elif is_data or (is_called and name not in _UNREAD and callable(value)):
                    parts.append((name, self._value(value)))
                elif name == "__init__" or name not in _UNREAD:
                    self._unnamed.append((number, name, value))
        return tuple(parts)

    def _instance(self, number: int, value: Any) -> Hashable:
        kind, is_module = type(value), issubclass(type(value), torch.nn.Module)
        bases = [base for base in kind.__mro__ if _is_library(base) and base is not object]
        if (bases and not is_module) or kind is object or hasattr(kind, "__slots__"):
            raise Opaque
        index = self._objects.add(value)
        if id(kind) not in self._reached:
            self._reached[id(kind)] = len(self._reached)
            described = self._class(self._reached[id(kind)], kind)
        else:
            described = self._reached[id(kind)]
        held = {
            name: x for name, x in vars(value).items() if not is_module or name not in _OF_MODULES
        }
        if is_module:
            if kind not in _PARAMETERS and not internals.calls_forward_directly(value):
                raise Opaque
            held |= internals.members_of(value)
        if len(bases) > 1:
            # The code of one of torch's layers is not followed, so it might read anything.
            return described, index, *[(name, self._value(x)) for name, x in held.items()]
        self._unnamed += [(number, name, x) for name, x in held.items()]
        return described, index


def describe(roots: Iterable[Chain], objects: Objects) -> tuple[Key, int]:
    """Describes values, each with some attributes that are read from it, and lists their tensors.

    Also says how many values that has reached.
    """
    description = _Description(objects)
    return description.whole(roots), description.count
