"""The private names of Dynamo and Inductor that fxfuse relies on. See also `internals.py`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

import torch
import torch._dynamo
from torch._dynamo.eval_frame import OptimizedModule

from fxfuse._base import faults, packages

__all__ = ["OptimizedModule"]

P = ParamSpec("P")
T = TypeVar("T")

dynamo: Any = torch._dynamo


Recompile: type[Exception] = dynamo.exc.RecompileError


#: Whether Inductor's CPU kernels keep a rounding to half precision. Those of 2.11 do not.
ROUNDS_ON_THE_CPU = bool(torch.__version__ >= "2.13")


#: The functions through which a library passes a call on to the user's code.
CALL_FORWARDERS = frozenset(
    {
        "Module._wrapped_call_impl",
        "Module._call_impl",
        "Module._call_impl.<locals>.inner",
        "Sequential.forward",
        "DistributedDataParallel.forward",
        "DistributedDataParallel._run_ddp_forward",
        "context_decorator.<locals>.decorate_context",
        "autocast_decorator.<locals>.decorate_autocast",
        "DataParallel.forward",
        "DataParallel.parallel_apply",
        "TransformerEncoder.forward",
        "TransformerDecoder.forward",
        "functional_call",
        "_functional_call",
        "checkpoint_sequential",
        "checkpoint_sequential.<locals>.run_function.<locals>.forward",
        "once_differentiable.<locals>.wrapper",
        "custom_fwd.<locals>.decorate_fwd",
        "custom_bwd.<locals>.decorate_bwd",
        "ContextDecorator.__call__.<locals>.inner",
        "singledispatch.<locals>.wrapper",
    }
)


def compile_calls_optimize() -> bool:
    """Whether torch.compile still looks up `torch._dynamo.optimize` when it is called."""
    code = getattr(inspect.unwrap(torch.compile), "__code__", None)
    return code is not None and {"_dynamo", "optimize"} <= set(code.co_names)


def compile_arguments(kwargs: Mapping[str, Any]) -> tuple[Hashable, dict[str, Any]]:
    """The backend and the user's settings, from what torch.compile passes to `dynamo.optimize`."""
    wrapper = kwargs.get("backend")
    given = {**getattr(wrapper, "kwargs", {}), "dynamic": kwargs.get("dynamic")}
    return getattr(wrapper, "compiler_fn", None), given


def unwrap_inlined(function: Callable[P, T]) -> Callable[P, T]:
    """Undoes the frame that OptimizedModule puts around torch's own modules for Dynamo's sake."""
    code = getattr(function, "__code__", None)
    if code is not None and code.co_filename == dynamo.external_utils.__file__:
        return getattr(function, "__wrapped__", function)
    return function


def untagged(function: Any) -> Any:
    """`nn.Module.__init__` without the wrapper that Dynamo puts around it when it first runs."""
    if getattr(function, "__module__", None) == "torch._dynamo.mutation_guard":
        return inspect.getclosurevars(function).nonlocals.get("init", function)
    return function


def wrapped_module(module: OptimizedModule) -> torch.nn.Module:
    """The module inside what `torch.compile` returned."""
    return module._orig_mod


def is_disabled(function: Callable[P, T]) -> bool:
    """Whether `torch.compiler.disable` was applied to the function."""
    return bool(getattr(function, "_torchdynamo_disable", False))


def forced_eager() -> bool:
    """Whether the user has switched compilation off for now."""
    return bool(dynamo.eval_frame._stance.stance == "force_eager" or dynamo.config.disable)


def may_compile() -> bool:
    """Whether the user's stance allows a new compile."""
    return bool(dynamo.eval_frame._stance.stance not in ("fail_on_recompile", "eager_on_recompile"))


def enters_dynamo(code: CodeType) -> bool:
    """Whether this is the wrapper that stock `torch.compile` returns."""
    return code.co_name == "compile_wrapper" and code.co_filename == dynamo.eval_frame.__file__


def asks_if_traced(frame: FrameType) -> bool:
    """Whether this call has another result under Dynamo, so that its caller goes another way."""
    asks = frame.f_code.co_name in ("is_compiling", "is_dynamo_compiling", "_is_make_fx_tracing")
    if not asks or (caller := frame.f_back) is None or packages.of(caller) == "fxfuse":
        return False
    return caller.f_code.co_qualname != "Module._call_impl"


def comes_from_numpy(placeholder: torch.fx.Node) -> bool:
    """Whether Dynamo has made this input of its graph from an array, or a number of NumPy's."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return isinstance(source, dynamo.source.NumpyTensorSource)


@contextlib.contextmanager
def keeping_validation() -> Iterator[None]:
    """Dynamo's first use switches off the checks of all distributions in the process."""
    kind = torch.distributions.Distribution
    before = kind._validate_args
    try:
        yield
    finally:
        kind.set_default_validate_args(before)


def without_recompiling() -> Any:
    """A block in which Dynamo raises `Recompile`, before running anything, if its guards fail."""
    return dynamo.config.patch(error_on_recompile=True)


def stands_for_plain_tensor(example: torch.Tensor) -> bool:
    """Whether one of Dynamo's examples is that of a dense tensor of torch's own class."""
    return type(example) is torch._subclasses.FakeTensor and example.layout is torch.strided


def mode_of(example: Any) -> Any:
    """A block in which new tensors have no data, like this example of Dynamo's."""
    return example.fake_mode


def depends_on_data(graph: torch.fx.Graph) -> bool:
    """Whether one of Dynamo's graphs has a number or a size that comes from a tensor's values."""
    return any(node.meta.get("unbacked_bindings") or node.target == "item" for node in graph.nodes)


def inductor_modes() -> tuple[str, ...]:
    """The values that `mode=` can take."""
    from torch._inductor import list_mode_options

    return tuple(list_mode_options())


def has_cpp_compiler() -> bool:
    """Whether Inductor can build CPU kernels here."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError) as error:
        faults.pass_interrupt(error)
        return False
    return True
