"""Traces and compiles a function with no Dynamo and no AOTAutograd, by torch's private names.

Their wrappers cost more per call than a small graph does. Without them, it is up to the caller to
check that later arguments fit, and to join the two directions in an autograd function.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, statically_known_true

__all__ = ["statically_known_true"]

Tensor = torch.Tensor
#: What Inductor makes of a graph. It empties the list of arguments, to free each one early.
Kernels: TypeAlias = Callable[[list[Any]], Sequence[Any]]

_SETTINGS = {
    # The caller decides where a tensor's elements lie, and saves some for the backward half.
    "comprehensive_padding": False,
    # A CUDA graph would overwrite the results of one visit to a loop on the next.
    "triton.cudagraphs": False,
    # The caller has checked sizes and strides.
    "size_asserts": False,
    "alignment_asserts": False,
    "fallback_random": True,
}


def numbers_of(arguments: Sequence[object]) -> list[int]:
    """The ints among some arguments, and the sizes and strides of the tensors."""
    found: list[int] = []
    for x in arguments:
        if isinstance(x, Tensor):
            found += (*x.shape, *x.stride())
        elif isinstance(x, int | torch.SymInt):
            found.append(x)  # type: ignore[arg-type]
    return found


def device_for_floats(arguments: Sequence[object]) -> torch.device:
    """Where a float becomes a tensor. A graph for one GPU thus needs no C++ and no transfer."""
    devices = {x.device for x in arguments if isinstance(x, Tensor)}
    is_one_gpu = len(devices) == 1 and all(device.type == "cuda" for device in devices)
    return devices.pop() if is_one_gpu else torch.device("cpu")


class Tracer:
    """One compilation. `examples` stand for the arguments: a float becomes a 0-dim double.

    An int or a size is symbolic if its position in `numbers_of(arguments)` is in `varying`.
    """

    def __init__(self, arguments: Sequence[Tensor | float], varying: Container[int]) -> None:
        self._sizes = symbolic_shapes.ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._sizes)
        self._device = device_for_floats(arguments)
        self.examples: list[Any] = []
        at = 0
        for k, x in enumerate(arguments):
            count = len(numbers_of([x]))
            kinds = [
                DimDynamic.DUCK if at + d in varying else DimDynamic.STATIC for d in range(count)
            ]
            self.examples.append(self._example(x, LocalSource(f"x{k}"), kinds))
            at += count
        self._numbers = numbers_of(
            [e for e, x in zip(self.examples, arguments, strict=True) if type(x) is not float]
        )

    def _example(self, x: Tensor | float, source: LocalSource, kinds: list[DimDynamic]) -> object:
        if isinstance(x, int):
            if kinds[0] is DimDynamic.STATIC or x < 2:
                return x
            symbol = self._sizes.create_symbol(x, source, DimDynamic.DUCK)
            return self._sizes.create_symintnode(symbol, hint=x, source=source)
        if not isinstance(x, Tensor):
            x = torch.empty((), dtype=torch.float64, device=self._device)
        # A blank tensor has no base, no offset and no history that the trace could come to rely on.
        with torch.inference_mode(False):
            blank = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        context: Any = symbolic_shapes.StatelessSymbolicContext(kinds[: x.dim()])
        return self._mode.from_tensor(blank, source=source, symbolic_context=context)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """A block in which ops on the examples compute shapes only."""
        with (
            torch.inference_mode(False),
            tracing(TracingContext(self._mode)),
            self._mode,
            enable_python_dispatcher(),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.set_detect_anomaly(False),
        ):
            yield

    def trace(
        self,
        function: Callable[..., object],
        primals: Sequence[object],
        tangents: Sequence[Tensor],
        decompositions: Mapping[Any, Callable[..., Tensor]],
    ) -> GraphModule:
        """`function(primals, tangents)` in Inductor's own ops, none of which works in place."""
        # The rule for max pooling uses `lowering`, and counts on others to have imported it.
        from torch._inductor import lowering  # noqa: F401
        from torch._inductor.decomposition import select_decomp_table

        table = dict(select_decomp_table())
        for op, rule in decompositions.items():
            table[op] = functools.partial(_first_that_applies, rule, table.get(op))
        # The tracing mode "symbolic" would give a fixed int the symbol of a size that equals it.
        with self.active():
            traced = make_fx(function)(primals, tangents)

            def pure(primals: Sequence[object], tangents: Sequence[Tensor]) -> object:
                return torch.func.functionalize(traced)(primals, tangents)

            with torch.no_grad():
                graph = make_fx(pure, table)(primals, tangents).graph
        graph.set_codegen(torch.fx.graph.CodeGen())
        graph.eliminate_dead_code()
        return GraphModule(graph.owning_module or {}, graph)

    def partition(self, joint: GraphModule, outputs: int) -> tuple[GraphModule, GraphModule]:
        """The forward half returns its outputs, then the tensors and the ints that it saves.

        The backward half takes those ints, those tensors, and the tangents.
        """
        with self.active():
            halves: tuple[GraphModule, GraphModule] = min_cut_rematerialization_partition(
                joint, None, num_fwd_outputs=outputs
            )
        return halves

    def compile(self, module: GraphModule, settings: Mapping[str, object]) -> Kernels:
        """Inductor's code, from its disk cache if it is there. Outputs keep their strides."""
        from torch._inductor import compile_fx, config
        from torch._inductor.virtualized import V

        output = module.graph.output_node()
        values = [getattr(x, "meta", {}).get("val") for x in output.args[0]]  # type: ignore[union-attr]
        strides = [x.stride() if isinstance(x, Tensor) else None for x in values]
        output.meta["original_output_strides"] = strides
        output.meta["user_visible_output_idxs"] = [
            k for k, s in enumerate(strides) if s is not None
        ]
        sizes = _with_all_symbols(module)
        inputs = [node.meta.get("val", 0) for node in module.graph.find_nodes(op="placeholder")]
        module.recompile()
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            tracing(TracingContext(self._mode)),
            V.set_fake_mode(self._mode),
            enable_python_dispatcher(),
            config.patch({**settings, **_SETTINGS}),
            _with_sound_row_buffers(),
        ):
            compiled: Any = compile_fx.compile_fx_inner(module, inputs)
        # For a graph that only hands on its inputs, Inductor returns a plain function.
        kernels: Kernels = getattr(compiled, "current_callable", compiled)

        def with_sizes(given: list[Any]) -> Sequence[Any]:
            given += [numbers_of([given[k]])[place] for k, place in sizes]
            return kernels(given)

        return with_sizes if sizes else kernels

    def guard(self) -> Callable[[Sequence[int]], bool]:
        """Whether all that was compiled so far is right for these `numbers_of` other arguments."""
        numbers: Any = self._numbers
        code = self._sizes.produce_guards_expression(numbers, ignore_static=False) or "True"
        compiled = compile(code, "<guards>", "eval")
        names = [f"t{k}" for k in range(len(numbers))]
        return lambda given: bool(
            eval(
                compiled, symbolic_shapes.SYMPY_INTERP, {"L": dict(zip(names, given, strict=True))}
            )
        )


@contextlib.contextmanager
def _with_sound_row_buffers() -> Iterator[None]:
    """A block in which a CPU kernel keeps a row in a buffer only if it takes one row at a time.

    Before torch 2.14, all the rows of a tile overwrite each other there.
    """
    from torch._inductor.codegen.cpp import OuterLoopFusedSchedulerNode
    from torch._inductor.virtualized import V

    name = "check_outer_fusion_loop_level_attr"
    can_fuse = getattr(OuterLoopFusedSchedulerNode, name)

    def can_fuse_soundly(node: object, kernels: Sequence[Any], depth: int) -> bool:
        is_tiled = any(loop.steps != 1 for loop in kernels[0].loop_nest.loops[:depth])
        has_buffers = bool(V.local_buffer_context.local_buffers)
        return not (is_tiled and has_buffers) and bool(can_fuse(node, kernels, depth))

    # The disk cache must not serve a kernel that was made without this check.
    config: Any = torch.compiler.config
    with (
        mock.patch.object(OuterLoopFusedSchedulerNode, name, can_fuse_soundly),
        config.patch(cache_key_tag=f"{config.cache_key_tag} sound row buffers"),
    ):
        yield


def _with_all_symbols(module: GraphModule) -> list[tuple[int, int]]:
    """Adds an input for each symbol that only a tensor has, since the cache guards no others.

    Returns the argument in which each is found, and its place among the `numbers_of` that.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    values = [node.meta.get("val") for node in inputs]
    known = {x.node.expr for x in values if isinstance(x, torch.SymInt)}
    found: list[tuple[int, int]] = []
    for k, value in enumerate(values):
        numbers: Sequence[object] = numbers_of([value])
        for place, size in enumerate(numbers):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                if size.node.expr not in known:
                    with module.graph.inserting_after(inputs[-1]):
                        inputs.append(module.graph.placeholder(f"symbol{len(found)}"))
                    inputs[-1].meta["val"] = size
                    known.add(size.node.expr)
                    found.append((k, place))
    return found


def _first_that_applies(
    first: Callable[..., Tensor], second: Callable[..., Tensor] | None, *args: Any, **kwargs: Any
) -> Tensor:
    found = first(*args, **kwargs)
    return second(*args, **kwargs) if found is NotImplemented and second else found


def target_for(mode: str | None) -> Hashable:
    """What code with the `settings_for` a mode is made for, apart from its arguments."""
    return mode, torch.get_num_threads()


def settings_for(mode: str | None, has_half_precision: bool) -> dict[str, object]:
    """Inductor's options for a mode, changed so that it rounds to half precision as eager does."""
    from torch._inductor import list_mode_options

    # In torch 2.11 a pattern removes a cast to half precision and back.
    exact = {"emulate_precision_casts": True, "pattern_matcher": False}
    # By default a kernel may take more threads than it has room for. `cpp.dynamic_threads` would
    # make room, but it starts threads even for the smallest loop.
    threads = {"cpp.threads": torch.get_num_threads()}
    return list_mode_options(mode or "default") | threads | (exact if has_half_precision else {})


def tracing_with(settings: Mapping[str, object]) -> contextlib.AbstractContextManager[object]:
    """A block in which a trace heeds Inductor's options, as it must to mark roundings."""
    from torch._inductor import config

    block: contextlib.AbstractContextManager[object] = config.patch({**settings, **_SETTINGS})
    return block


def with_kernels(
    kernels: Kernels, wrap: Callable[[Callable[..., None]], Callable[..., None]]
) -> Kernels:
    """The same code, which calls `wrap(kernel)` in place of each of its own kernels."""
    from torch._inductor import utils

    function: Any = getattr(kernels, "__func__", kernels)
    if function.__module__ == utils.__name__:
        # Before torch 2.13, a wrapper copies the GPU's inputs that are not aligned.
        held = inspect.getclosurevars(function).nonlocals
        return utils.align_inputs_from_check_idxs(
            with_kernels(held["model"], wrap), held["inputs_to_check"], held["mutated_input_idxs"]
        )
    names = dict(function.__globals__)
    for name, value in function.__globals__.items():
        if name.startswith("cpp_") and callable(value):
            names[name] = wrap(value)
        elif name.startswith("triton_") and hasattr(value, "run"):
            names[name] = _TritonKernel(wrap(functools.partial(_launch, value)))
    made: Any = FunctionType(function.__code__, names, closure=function.__closure__)
    bound: Kernels = made.__get__(kernels.__self__) if isinstance(kernels, MethodType) else made
    return bound


class _TritonKernel(NamedTuple):
    function: Callable[..., None]

    def run(self, *args: object, stream: int) -> None:
        self.function(*args)


def _launch(kernel: Any, *args: object) -> None:
    kernel.run(*args, stream=torch.cuda.current_stream().cuda_stream)


def native_function(parameters: list[str], source: str) -> Callable[..., None]:
    """The function `kernel` of some C++ source, from Inductor's disk cache if it is there."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    function: Callable[..., None] = CppPythonBindingsCodeCache.load_pybinding(parameters, source)
    return function


def call_on(target: Callable[..., Tensor], x: Node, *args: Any, **kwargs: Any) -> Node:
    """Adds a call to a traced graph, with the fake value that Inductor needs for it."""
    node = x.graph.call_function(target, (x, *args), kwargs)
    node.meta["val"] = target(x.meta["val"], *args, **kwargs)
    return node
