"""The values that exist only inside a nest.

Beside these, a variable may hold an ordinary Python object that is the same in every lane, a host
value that varies by lane (`Affine` or `Table`), or a tuple or slice of any of them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import EllipsisType, ModuleType
from typing import Any, NamedTuple, NewType, TypeAlias, final

import torch

from fxfuse._base.refusals import Reason, Refusal
from fxfuse._lanes import axes as ax
from fxfuse._lanes.axes import Affine, Axes, Axis, Ints, Table
from fxfuse._lanes.selections import Flags
from fxfuse._lanes.space import Space
from fxfuse._lanes.terms import Access, Term
from fxfuse._lift.syntax.source import FunctionNode
from fxfuse._ops.call import Call
from fxfuse._ops.spellings import Function

#: One of the user's objects, the same in all lanes. It is made where the object is read, and says
#: that no attribute may be used before a test of its class.
Plain = NewType("Plain", object)


@final
class Buffer:
    """The memory of one tensor in each lane of `axes`. `term` is what it holds at present."""

    __slots__ = (
        "axes",
        "borrowed",
        "frozen",
        "is_new_somewhere",
        "maker",
        "ordered_like",
        "outside",
        "sources",
        "space",
        "stores",
        "term",
        "unrecorded",
    )

    def __init__(self, term: Term, space: Space, outside: torch.Tensor | None = None) -> None:
        self.term = term
        self.space = space
        self.axes = space.axes
        self.outside = outside
        self.stores: tuple[tuple[Access, Term, bool], ...] = ()
        #: Buffers whose memory eager might share with this one, and what they held at the time.
        self.sources: tuple[tuple[Buffer, Term], ...] = ()
        self.frozen = False
        #: Whether it joins the arms of a branch, and in some lane shares no memory with a source.
        self.is_new_somewhere = False
        #: When the outermost loop that shares it began, if that has written to it under `no_grad`.
        self.unrecorded: int | None = None
        #: Whether it stands for several of the user's tensors.
        self.borrowed = False
        #: The call that returned it, the call's operands, and its place among the results.
        self.maker: tuple[Call, Sequence[View | Term | ax.Affine | ax.Table], int] | None = None
        #: If a rule made it from other calls: the tensors that decide its order in memory.
        self.ordered_like: Sequence[View] | None = None


@final
class View:
    """A tensor: part of a buffer. `entries` index the buffer over lanes and `dims`.

    With no `entries` it is the whole buffer. `lanes` says which lane's buffer, if not its own.
    """

    __slots__ = ("buffer", "dims", "entries", "lanes", "locked", "shape")

    def __init__(
        self,
        buffer: Buffer,
        entries: tuple[Ints, ...] | None = None,
        dims: Axes = (),
        lanes: dict[Axis, Ints] | None = None,
        locked: bool = False,
    ) -> None:
        self.buffer = buffer
        self.entries = entries
        self.dims = dims
        self.lanes = lanes
        self.locked = locked
        self.shape = buffer.term.shape if entries is None else ax.sizes(dims)

    @property
    def dtype(self) -> torch.dtype:
        """The tensor's dtype."""
        return self.buffer.term.dtype

    @property
    def device(self) -> torch.device:
        """The tensor's device."""
        return self.buffer.term.device

    def explicit(self) -> tuple[tuple[Ints, ...], Axes]:
        """The entries and dims, spelled out if this is the whole buffer."""
        if self.entries is not None:
            return self.entries, self.dims
        dims = tuple(map(Axis, self.shape))
        return tuple([dim.counter for dim in dims]), dims

    def select(self, picks: Sequence[Ints], dims: Sequence[Axis], space: Space) -> View:
        """A view of this one: `picks` has an index for each dimension, over lanes and `dims`."""
        if self.entries is not None:
            mapping = dict(zip(self.dims, picks, strict=True))
            picks = [ax.substitute(space.resolve(entry), mapping) for entry in self.entries]
        return View(self.buffer, tuple(picks), tuple(dims), self.lanes, self.locked)


@final
class Extent:
    """The real part of a padded dimension: `count` places from `start`, or those in `flags`."""

    __slots__ = ("_count", "flags", "start")

    def __init__(self, real: Ints | Flags, start: Ints = 0) -> None:
        self._count = real
        self.start = start
        self.flags = real if type(real) is Flags else None

    @property
    def count(self) -> Ints:
        """How many places are real. For flags, the first call may have to wait for the device."""
        if type(self._count) is Flags:
            self._count = self._count.counts
        return self._count

    @property
    def is_known(self) -> bool:
        """Whether `count` can be had without reading a mask."""
        return self.flags is None or self.flags.selection.is_known

    @property
    def is_prefix(self) -> bool:
        """Whether the padding comes last."""
        return self.flags is None and type(self.start) is int and self.start == 0


Extents = Sequence[Extent | None]


@final
@dataclasses.dataclass(eq=False, slots=True)
class Ragged:
    """A tensor whose shape varies by lane. A dimension with no extent has no padding."""

    view: View
    extents: tuple[Extent | None, ...]

    @property
    def dtype(self) -> torch.dtype:
        """The tensor's dtype."""
        return self.view.dtype

    @property
    def device(self) -> torch.device:
        """The tensor's device."""
        return self.view.device


@final
@dataclasses.dataclass(eq=False, slots=True)
class LaneChoice:
    """Different kinds of value in different lanes: `options[selector]`.

    If `is_merged`, they are a number and a tensor that holds that number in the number's lanes.
    """

    selector: Ints
    options: tuple[Value, ...]
    is_merged: bool = False
    #: The options as one ragged tensor, and the lanes for which that was made.
    joined: tuple[Space, Value] | None = None


@final
@dataclasses.dataclass(eq=False, slots=True)
class Position:
    """An integer for indexing only: its type varies, or it has to stay on the device."""

    value: Ints | View

    def __bool__(self) -> bool:
        raise Refusal(Reason.RECURRENCE, "an index is tested")


class Append(NamedTuple):
    """One statement's appends to a list."""

    space: Space
    tick: int
    value: Value


@final
@dataclasses.dataclass(eq=False, slots=True)
class LaneList:
    """A list in each lane of `space`: first `items`, then the `entries` in the loop's order."""

    space: Space
    items: tuple[Value, ...]
    entries: tuple[Append, ...] = ()
    #: When it was last read as a whole, and when an item was.
    last_read: int = -1
    last_peek: int = -1
    frozen: bool = False
    #: What a loop that is still open has inserted at the front.
    front: tuple[Append, ...] = ()
    #: The user's list, if this one holds what the nest appends to that.
    base: list[Any] | None = None
    #: The lists of the heap that have taken its place. See `lists.reified`.
    real: Value = None
    serial: int = dataclasses.field(default_factory=itertools.count().__next__)


@final
@dataclasses.dataclass(eq=False, slots=True)
class LaneIterable:
    """Something to iterate over. An iterator is `spent` after one loop in the space that made it.

    `distinct` items were captured one by one, so there is little to gain from giving them lanes.
    Each of the `checks` refuses if the source has changed its length since.
    A generator's items are all made before the first is used. Each of `look_backs` refuses if that
    shows even to a builtin that reads them to the end, such as `sum` or `extend`.
    """

    count: Ints
    item: Callable[[Ints], Value]
    made_in: Space | None = None
    spent: bool = False
    distinct: bool = False
    checks: tuple[Callable[[], None], ...] = ()
    is_range: bool = False
    look_backs: tuple[Callable[[], None], ...] = ()

    def look_back(self) -> None:
        """For such a builtin to call once it has used the items."""
        for check in self.look_backs:
            check()


@final
@dataclasses.dataclass(eq=False, slots=True)
class Generator:
    """An iterator that has not begun. `run` gives all its items, when something asks for them."""

    run: Callable[[], LaneIterable]
    made_in: Space
    spent: bool = False


@final
@dataclasses.dataclass(eq=False, slots=True)
class Method:
    """A function, or the name of a method of a tensor or a list, bound to a value of the nest."""

    function: Function | str
    owner: Value


@final
@dataclasses.dataclass(eq=False, slots=True)
class Closure:
    """A function defined in the nest."""

    node: FunctionNode
    #: The `Frame` in which it was defined, whose class is built on this module.
    frame: Any
    defaults: tuple[Value, ...]
    named_defaults: Kwargs


@final
@dataclasses.dataclass(eq=False, slots=True)
class Super:
    """The result of `super()`."""

    start: Value
    instance: Value


@final
@dataclasses.dataclass(eq=False, slots=True)
class Carry:
    """A variable that a loop assigns. It is `needed` if an iteration reads what came before."""

    name: str
    #: Whether it serves only to compute indices, and only within the loop.
    is_index: bool = False
    needed: bool = False
    #: Whether `+=` was applied to what came before.
    updated: bool = False
    #: Whether the value was given a second name, which would see such an update.
    is_shared: bool = False
    #: Whether it starts as something other than None, and whether an iteration relied on that.
    is_set: bool = False
    is_tested: bool = False


class NeedsCarriedValue(Exception):
    """Passes over a statement that needs a value from an earlier iteration."""


class Fold(NamedTuple):
    """An associative op other than addition. A join has a `dim`, and may put new parts first."""

    function: Function
    dim: int = 0
    prepends: bool = False


class Addend(NamedTuple):
    """What one statement adds to a carried variable, or folds into it: a term or a host value."""

    space: Space
    tick: int
    value: Term | Host
    in_place: bool
    grad_enabled: bool = True
    #: A term is negated only once it has the total's dtype: an int16 cannot hold +32768.
    is_negated: bool = False
    fold: Fold | None = None
    extents: Extents = ()
    #: If a branch has become a mask: the lanes in which it counts. A term has zeros in the others.
    when: Term | None = None

    @property
    def number(self) -> Host:
        """The value, which is known not to be a term."""
        assert type(self.value) is not Term
        return self.value


@final
@dataclasses.dataclass(eq=False, slots=True)
class Carried:
    """Whatever the previous iteration left in a variable, plus the addends."""

    carry: Carry
    addends: tuple[Addend, ...] = ()


@final
@dataclasses.dataclass(eq=False, slots=True)
class Combination:
    """A call such as `zip(a, b)` that was put off, so that a loop can see its arguments."""

    target: Function
    args: tuple[Value, ...]
    kwargs: Kwargs


@final
class LaneSize(tuple[Ints, ...]):
    """A `torch.Size` of which some entry varies by lane."""

    __slots__ = ()


@final
class Missing:
    """The value of a variable that is not bound, or cannot be known yet."""


#: A real object that is the same in all lanes. The classes are those that rules make themselves.
Ordinary: TypeAlias = (
    int
    | float
    | str
    | range
    | torch.dtype
    | torch.device
    | torch.Tensor
    | EllipsisType
    | ModuleType
    | list[Any]
    | Function
    | Plain
    | None
)
#: A real object in each lane.
Host: TypeAlias = Ordinary | Affine | Table
TensorValue: TypeAlias = View | Ragged
#: What an expression evaluates to.
Value: TypeAlias = (
    Host
    | TensorValue
    | LaneChoice
    | Position
    | LaneList
    | LaneIterable
    | Generator
    | Combination
    | Method
    | Closure
    | Super
    | Carried
    | Missing
    | slice
    | tuple["Value", ...]
)
Args: TypeAlias = Sequence[Value]
Kwargs: TypeAlias = dict[str, Value]

UNBOUND, UNKNOWN = Missing(), Missing()

_COMPOUND = (tuple, slice)
_INSIDE = frozenset(
    {*ax.LANES, View, Ragged, LaneChoice, Position, LaneList, LaneIterable}
    | {Generator, Method, Closure, Super, Carried, Missing}
)


def is_ordinary(value: Value) -> bool:
    """Whether this is a real Python object, the same in every lane."""
    if type(value) in _INSIDE:
        return False
    if isinstance(value, tuple):
        for item in value:
            if type(item) in _INSIDE or (isinstance(item, _COMPOUND) and not is_ordinary(item)):
                return False
        return True
    return type(value) is not slice or is_ordinary((value.start, value.stop, value.step))


def is_host(value: Value) -> bool:
    """Whether this is a real Python object in each lane."""
    if isinstance(value, tuple):
        return all(map(is_host, value))
    if type(value) is slice:
        return is_host((value.start, value.stop, value.step))
    return isinstance(value, ax.LANES) or type(value) not in _INSIDE


def rebuilt(like: tuple[Value, ...], items: Iterable[Value]) -> tuple[Value, ...]:
    """A tuple of the same type with other items."""
    kind, parts = type(like), list(items)
    if kind is torch.Size or kind is LaneSize:
        kind = torch.Size if all(type(part) is int for part in parts) else LaneSize
    make: Callable[[list[Value]], tuple[Value, ...]] = getattr(kind, "_make", kind)
    return make(parts)


#: Restates a host value that varies along some lanes in terms of others.
Translate: TypeAlias = Callable[[Ints], Ints]


def move(value: Value, translate: Translate) -> Value:
    """The value as seen from other lanes."""
    if isinstance(value, ax.LANES):
        return translate(value)
    if type(value) is View:
        return _moved_view(value, translate)
    if type(value) is Position:
        inner = value.value
        return Position(_moved_view(inner, translate) if type(inner) is View else translate(inner))
    if type(value) is Ragged:
        extents = [extent and _moved_extent(extent, translate) for extent in value.extents]
        return Ragged(_moved_view(value.view, translate), tuple(extents))
    if type(value) is LaneChoice:
        return LaneChoice(translate(value.selector), _moved_all(value.options, translate))
    if type(value) is LaneList and value.real is not None:
        return move(value.real, translate)
    if type(value) is LaneList and all(entry.space is value.space for entry in value.entries):
        value.frozen = True
        items = (*value.items, *(entry.value for entry in value.entries))
        return LaneList(value.space, _moved_all(items, translate), frozen=True)
    if isinstance(value, Carried | Missing) or is_ordinary(value):
        return value
    if type(value) is slice:
        return slice(*_moved_all((value.start, value.stop, value.step), translate))
    if isinstance(value, tuple):
        return rebuilt(value, _moved_all(value, translate))
    raise Refusal(Reason.IRREGULAR, "a list, iterator or function outlives its branch or iteration")


def _moved_all(items: Iterable[Value], translate: Translate) -> tuple[Value, ...]:
    return tuple([move(item, translate) for item in items])


def _moved_view(view: View, translate: Translate) -> View:
    own = view.lanes or {axis: axis.counter for axis in view.buffer.axes}
    entries = view.entries and tuple(map(translate, view.entries))
    lanes = {axis: translate(lane) for axis, lane in own.items()}
    return View(view.buffer, entries, view.dims, lanes, view.locked)


def _moved_extent(extent: Extent, translate: Translate) -> Extent:
    if (flags := extent.flags) is not None:
        return Extent(flags._replace(lanes=tuple(map(translate, flags.lanes))))
    return Extent(translate(extent.count), translate(extent.start))


def settled(value: Value) -> Value:
    """The value, unless it depends on an earlier iteration."""
    for option in value.options if type(value) is LaneChoice else (value,):
        if type(option) is Carried:
            option.carry.needed = True
            raise NeedsCarriedValue
    if value is UNKNOWN:
        raise NeedsCarriedValue
    return value


def related(buffer: Buffer) -> list[Buffer]:
    """A buffer, and those with which it may share memory in eager."""
    return [buffer, *(source for source, _ in buffer.sources)]


def buffers(value: Value) -> Iterator[Buffer]:
    """The buffers of the nest whose memory a value may hold."""
    if isinstance(value, View | Ragged):
        buffer = value.view.buffer if isinstance(value, Ragged) else value.buffer
        yield from (buffer, *(source for source, _ in buffer.sources))
    elif type(value) is LaneList:
        yield from buffers((*value.items, *(x.value for x in value.entries + value.front)))
    elif type(value) is Method:
        yield from buffers(value.owner)
    elif isinstance(value, tuple | LaneChoice):
        for item in value.options if isinstance(value, LaneChoice) else value:
            yield from buffers(item)
