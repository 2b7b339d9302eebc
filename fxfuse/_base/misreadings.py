"""Where Dynamo's picture of Python is wrong, or has no guard. It uses Dynamo's private names."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import itertools
import os
import random
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from fxfuse._base.compilers import dynamo

_DICTS = (dict, collections.defaultdict, collections.OrderedDict)


def _traced() -> Any:
    """What Dynamo has made of the code for which it is calling a backend."""
    return dynamo.symbolic_convert.InstructionTranslator.current_tx().output


def changes_objects() -> bool:
    """Whether the code that Dynamo has just traced changes an object that it has not made.

    A hook that it registers on a tensor is such a change, of which Dynamo keeps a separate record.
    """
    effects = _traced().side_effects
    if effects.tensor_hooks:
        return True
    return any(x.source and effects.is_modified(x) for x in effects.id_to_variable.values())


def has_misread() -> bool:
    """Whether the code that Dynamo has just traced uses an object that it models wrongly.

    It has no guard on the state of a generator, forgets the `maxlen` of a deque and the order of
    an OrderedDict that it changes, and looks through `functools.lru_cache`. It keeps the members
    of a set in the order of their insertion, where Python goes by their hashes.
    """
    output = _traced()
    effects = output.side_effects
    for x in effects.keepalive:
        if isinstance(x, random.Random | collections.deque | set):
            return True
        if type(x) is collections.OrderedDict and x in effects and effects.is_modified(effects[x]):
            return True
    is_cached = any(guard.name.endswith(".__wrapped__") for guard in output.guards)
    # torch's own sets, as in `Module.parameters`, only tell what has been seen.
    own = os.path.join(os.path.dirname(torch.__file__), "")
    traced = [x for x in output.tracing_context.traced_code if not x.co_filename.startswith(own)]
    steps = [step for code in traced for step in dis.get_instructions(code)]
    if is_cached or output.random_calls or any(map(_is_misread, steps)):
        return True
    if any(itertools.starmap(_hides_missing_name, itertools.pairwise(steps))):
        return True
    names = {x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")}
    # It takes a number of NumPy's for an array, which is no `float`, and an array for a tensor.
    has_numpy = any("___from_numpy(" in guard.name for guard in output.guards)
    if has_numpy and names & {"isinstance", "type", "is_tensor"}:
        return True
    picks = any(x.opname == "LOAD_GLOBAL" and x.argval in ("max", "min") for x in steps)
    return any(_is_mistranslated(node, picks) for node in output.graph.nodes)


def _is_misread(step: dis.Instruction) -> bool:
    """Whether it makes a set, or reads something of a tensor's that Dynamo has no guard on."""
    if step.opname == "LOAD_ATTR":
        return step.argval in ("is_leaf", "grad_fn", "retains_grad")
    is_set = step.opname == "LOAD_GLOBAL" and step.argval in ("set", "frozenset")
    return is_set or step.opname == "BUILD_SET"


def _hides_missing_name(step: dis.Instruction, following: dis.Instruction) -> bool:
    """Whether it may go on without an attribute or a global. Dynamo misses one that is set later.

    That takes a handler such as `except AttributeError`, or a look into `__dict__`.
    """
    if step.opname == "PUSH_EXC_INFO":
        return following.opname == "POP_TOP" or following.argval in ("Exception", "BaseException")
    if step.opname == "LOAD_GLOBAL":
        return step.argval in ("AttributeError", "NameError", "vars")
    return step.opname == "LOAD_ATTR" and step.argval == "__dict__"


def _is_mistranslated(node: torch.fx.Node, picks: bool) -> bool:
    """Whether this op may stand for Python that does something else.

    Python's `max` and `min`, which the code names if it `picks`, return one of their arguments.
    Dynamo computes a tensor from both, which gives both a gradient. And its `torch.Tensor(array)`
    keeps the array's dtype.
    """
    if node.target is torch.Tensor:
        return bool(node.all_input_nodes)
    return picks and node.target in (torch.clamp, torch.maximum, torch.minimum)


def guarding_hooks() -> Any:
    """A block in which Dynamo guards on a module's hooks, so that it sees one that comes later."""
    return dynamo.config.patch(skip_nnmodule_hook_guards=False)


def guarding_aliases() -> Any:
    """A block in which Dynamo guards on an argument that is also a global.

    It takes the two for one input, and by itself never checks that they still are. For
    `kernel = lambda a: a @ train.T`, the graph of `kernel(train)` would serve `kernel(test)` too.
    """
    builder, source = dynamo.variables.builder, dynamo.source
    usual = builder.make_dupe_guard

    def guard(found: Any, earlier: Any) -> Any:
        both = (found, earlier) if earlier else ()
        if any(map(source.is_from_local_source, both)):
            if any(map(source.is_from_global_source, both)):
                check = dynamo.guards.GuardBuilder.DUPLICATE_INPUT
                return functools.partial(check, source_b=earlier)
        return usual(found, earlier)

    return mock.patch.object(builder, "make_dupe_guard", guard)


def _wrapping(owner: type, name: str, wrapper: Callable[..., Any]) -> Any:
    """A block in which `wrapper` stands for a method, and gets that after `self`."""
    return mock.patch.object(owner, name, functools.partialmethod(wrapper, getattr(owner, name)))


@contextlib.contextmanager
def guarding_lookups() -> Iterator[None]:
    """A block in which Dynamo guards on two lookups that it takes to be constant.

    One is whether a Python module or a function has an attribute, as in `getattr(config, "scale",
    1)`. The other is which method of a builtin class a variable holds, as in `pool = Tensor.sum`.
    """
    variables, guards = dynamo.variables, dynamo.guards

    def has_attribute(owner: Any, usual: Callable[..., Any], tx: Any, name: str) -> Any:
        if owner.source:
            check = functools.partial(guards.GuardBuilder.HASATTR, attr=name)
            guards.install_guard(owner.source.make_guard(check))
        return usual(owner, tx, name)

    def wrap(builder: Any, usual: Callable[..., Any], value: Any) -> Any:
        if type(value) in (types.MethodDescriptorType, types.WrapperDescriptorType):
            builder.install_guards(guards.GuardBuilder.ID_MATCH)
        return usual(builder, value)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_wrapping(variables.builder.VariableBuilder, "_wrap", wrap))
        for kind in (
            variables.PythonModuleVariable,
            variables.UserFunctionVariable,
            variables.FunctoolsPartialVariable,
        ):
            stack.enter_context(_wrapping(kind, "call_obj_hasattr", has_attribute))
        yield


def guard_dicts() -> None:
    """Has Dynamo guard on the keys of each dict that it has just traced, and on their order.

    By itself it misses the order in `**kwargs`, `{**d}` and `d.copy()`, among others. It also
    misses that an empty `defaultdict`, which the code has tested, is filled later.
    """
    output = _traced()
    effects, guards = output.side_effects, dynamo.guards
    for x in effects.keepalive:
        if type(x) in _DICTS and x in effects and (source := effects[x].source):
            guards.install_guard(source.make_guard(guards.GuardBuilder.DICT_KEYS_MATCH))
            output.guard_on_key_order.add(source)
