"""A loop over tables. Each step reads some rows, calls a graph, and writes the results to others.

A recurrence `h = f(h, x[t])` reads row t of its history and of x, and writes row t + 1. A wavefront
reads and writes many rows in each step. No row is written twice, unless nothing reads it after
that, so the backward pass is the same loop in reverse, with gradients in place of values.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from fxfuse._base import artifacts, faults, internals, reports, sessions
from fxfuse._base.options import Options
from fxfuse._lower import autograd, cpu_loop, cuda_loop, halves, inductor, moves, weights
from fxfuse._lower.autograd import Argument, Forward, Gradients, GraphFunction
from fxfuse._lower.moves import Move
from fxfuse._lower.timing import Timing

Tensor = torch.Tensor
#: New code is compared with the plain graph on this many steps of each kind.
TRIAL_STEPS = 4
_ADDABLE = (torch.float32, torch.float64)


class Port(NamedTuple):
    """In its k-th step, a graph takes or returns `arguments[table][rows[k]]`."""

    table: int
    rows: Tensor


class Stage(NamedTuple):
    """One kind of step. The graph takes what it `reads`, and then some arguments as they are."""

    module: GraphModule
    reads: Sequence[Port]
    constants: Sequence[int]
    writes: Sequence[Port]


class Loop(NamedTuple):
    """`order` has the stage of each step. It returns the first `written` arguments."""

    stages: Sequence[Stage]
    order: Tensor
    written: int

    def plain(self, *arguments: Argument) -> list[Tensor]:
        """Runs op by op. Each row is its own tensor, so that the gradient takes linear time."""
        tables = _tensors(arguments)
        rows = [list(tables[k].unbind()) for k in range(self.written)]
        steps = []
        for stage in self.stages:
            reads = [
                p.rows.tolist() if p.table < self.written else tables[p.table][p.rows].unbind()
                for p in stage.reads
            ]
            steps.append(zip(*reads, *(port.rows.tolist() for port in stage.writes), strict=True))
        for k in self.order.tolist():
            stage, places = self.stages[k], next(steps[k])
            given = [
                at if port.table >= self.written else _taken(rows[port.table], at)
                for port, at in zip(stage.reads, places, strict=False)
            ]
            results = stage.module.forward(*given, *[arguments[c] for c in stage.constants])
            for port, at, result in zip(stage.writes, places[len(given) :], results, strict=True):
                for place, row in (
                    [(at, result)] if type(at) is int else zip(at, result.unbind(), strict=True)
                ):
                    rows[port.table][place] = row
        return [torch.stack(table) for table in rows]

    def positions(self) -> Tensor:
        """For each step, how many of its stage came before it."""
        if len(self.stages) == 1:
            return torch.arange(len(self.order), device="cpu")
        counts = torch.nn.functional.one_hot(self.order, len(self.stages)).cumsum(0)
        return counts.gather(1, self.order[:, None])[:, 0] - 1

    def beginning(self) -> Loop:
        """The first few steps of each stage. What the others would write stays as it is."""
        stages = [
            stage._replace(
                reads=[Port(port.table, port.rows[:TRIAL_STEPS]) for port in stage.reads],
                writes=[Port(port.table, port.rows[:TRIAL_STEPS]) for port in stage.writes],
            )
            for stage in self.stages
        ]
        return Loop(stages, self.order[self.positions() < TRIAL_STEPS], self.written)

    def as_used(self, run: GraphFunction, *arguments: Argument) -> list[Tensor]:
        """The results of `run`, in which a row that is written twice takes no gradient."""
        tables = list(run(*arguments))
        for k, table in enumerate(tables):
            rows = [p.rows.flatten() for x in self.stages for p in x.writes if p.table == k]
            if rows:
                spare = torch.cat(rows).bincount().gt(1).nonzero()[:, 0].to(table.device)
                tables[k] = table.index_copy(0, spare, table.detach()[spare])
        return tables


def _tensors(arguments: Sequence[Argument]) -> dict[int, Tensor]:
    return {k: x for k, x in enumerate(arguments) if isinstance(x, Tensor)}


def _taken(rows: Sequence[Tensor], at: int | list[int]) -> Tensor:
    return rows[at] if isinstance(at, int) else torch.stack([rows[k] for k in at])


def _first_inputs(stage: Stage, arguments: Sequence[Argument]) -> list[Argument]:
    tables = _tensors(arguments)
    read = [tables[p.table].detach()[p.rows[:1]][0].contiguous() for p in stage.reads]
    return [*read, *(arguments[k] for k in stage.constants)]


class _Code:
    """Inductor's code for both directions of one stage."""

    def __init__(
        self, stage: Stage, arguments: Sequence[Argument], trained: Sequence[bool], mode: str | None
    ) -> None:
        inputs, settings = _first_inputs(stage, arguments), artifacts.settings_for(mode, False)
        sources = [*(port.table for port in stage.reads), *stage.constants]
        floats, every = [type(x) is float for x in inputs], len(inputs) + len(stage.writes)
        self.floats = [k for k, is_float in enumerate(floats) if is_float]
        with artifacts.tracing_with(settings):
            tracer = artifacts.Tracer(inputs, ())
            both = halves.split(tracer, stage.module, floats, [trained[k] for k in sources], every)
            self.halves, self.forward = both, tracer.compile(both.forward, settings)
            with tracer.active():
                #: The inputs whose gradients are made after the loop. See `weights`.
                self.deferred = (
                    weights.defer(both.backward, len(stage.reads)) if both.backward else []
                )
            self.backward = both.backward and tracer.compile(both.backward, settings)
        #: Pairs of a table that the stage writes, and an argument that gets a gradient from it.
        self.flows = {
            (stage.writes[output].table, source)
            for source, outputs in zip(sources, both.reaches, strict=False)
            for output in outputs
        }


def _closure(found: set[int], pairs: set[tuple[int, int]]) -> set[int]:
    while more := {second for first, second in pairs if first in found} - found:
        found = found | more
    return found


class _Run:
    """One call of a compiled loop."""

    def __init__(self, loop: Loop, codes: Sequence[_Code], arguments: Sequence[Argument]) -> None:
        self.loop, self.codes, self.device = loop, codes, _tensors(arguments)[0].device
        self.flows = {pair for code in codes for pair in code.flows}
        #: For each stage: what its backward half takes, and the buffers that have a history.
        self.saved: list[tuple[Sequence[object], Sequence[Tensor]]] = []
        self.types = {k: (x.shape, x.dtype) for k, x in _tensors(arguments).items()}
        self.trained = {k for k, x in enumerate(inductor.gradients_wanted(arguments)) if x}

    def _behind(self) -> list[set[int]]:
        """For each table that is written, the trained arguments that get a gradient from a step."""
        direct = [{b for a, b in self.flows if a == k} for k in range(self.loop.written)]
        return [_closure(sources, self.flows) & self.trained for sources in direct]

    def cuts_a_gradient(self) -> bool:
        """Gradients are followed by table, which is too coarse if steps detach a trained start."""
        return any(k in self.trained - found for k, found in enumerate(self._behind()))

    def forward(self, arguments: Sequence[Argument]) -> Forward:
        if self.loop.written > 1:
            behind = list(enumerate(self._behind()))
            reaches = [{k for k, found in behind if x in found} for x in range(len(arguments))]
            if inductor.go_apart(arguments, reaches):
                raise inductor.Rejected
        loop, tables = self.loop, _tensors(arguments)
        read = {port.table for stage in loop.stages for port in stage.reads}
        tables |= {k: tables[k].detach().contiguous() for k in read}
        for k in range(loop.written):
            tables[k] = tables[k].detach().clone(memory_format=torch.contiguous_format)
        programs, kept, flags = [], list[Tensor](), list[Tensor]()
        for stage, code in zip(loop.stages, self.codes, strict=True):
            inputs = inductor.kernel_inputs(_first_inputs(stage, arguments), code.floats, ())
            results, calls = moves.record(code.forward, inputs)
            step = [
                moves.load(buffer, tables[port.table], port.rows)
                for buffer, port in zip(inputs, stage.reads, strict=False)
            ]
            step += calls
            step += [
                moves.store(buffer, tables[port.table], port.rows)
                for buffer, port in zip(results, stage.writes, strict=False)
            ]
            count, steps = len(stage.writes), torch.arange(len(stage.writes[0].rows), device="cpu")
            saved = results[count + code.halves.flags :]
            logged = _changing(saved, inputs[len(stage.reads) :])
            for buffer in [*logged, *results[count : count + code.halves.flags]]:
                history = buffer.new_empty(len(steps), *buffer.shape)
                (kept if any(buffer is x for x in logged) else flags).append(history)
                step.append(moves.store(buffer, history, steps))
            self.saved.append((saved, logged))
            programs.append(step)
        _repeat(self.device, programs, loop.order, loop.positions())
        if any(flag.any() for flag in flags):
            raise inductor.Rejected
        needed = _closure(self.trained, {(second, first) for first, second in self.flows})
        # Saving the constants has autograd notice a change to one.
        kept += [
            tables[stage.constants[k - len(stage.reads)]]
            for stage, code in zip(loop.stages, self.codes, strict=True)
            for k in code.halves.kept
            if k >= len(stage.reads) and k not in code.floats
        ]
        outputs = [tables[k] for k in range(loop.written)]
        backward = functools.partial(self.backward, len(arguments))
        return Forward(outputs, [k in needed for k in range(loop.written)], kept, backward)

    def backward(self, count: int, kept: Sequence[Tensor], grads: Gradients) -> Gradients | None:
        loop, histories, programs = self.loop, iter(kept), list[list[Move]]()
        totals = {
            k: torch.zeros(self.types[k][0], dtype=self.types[k][1], device=self.device)
            for k in {k for pair in self.flows for k in pair}
        }
        totals |= {
            k: grad.clone(memory_format=torch.contiguous_format)
            for k, grad in enumerate(grads)
            if grad is not None
        }
        factors: list[tuple[int, Tensor, Tensor]] = []
        for stage, code, (saved, logged) in zip(loop.stages, self.codes, self.saved, strict=True):
            steps = torch.arange(len(stage.writes[0].rows), device="cpu")
            step = [moves.load(buffer, next(histories), steps) for buffer in logged]
            programs.append(step + _backward_moves(stage, code, saved, totals, factors))
        _repeat(self.device, programs, loop.order.flip(0), loop.positions().flip(0))
        for k, left, right in factors:
            totals[k] += weights.product(left, right)
        for port in [
            port for stage in loop.stages for port in stage.writes if port.table in totals
        ]:
            totals[port.table].index_fill_(0, port.rows.flatten().to(self.device), 0)
        given = {k for k, grad in enumerate(grads) if grad is not None}
        reached = _closure(given, self.flows)
        found = [totals[k] if k in reached & self.trained else None for k in range(count)]
        is_whole = reached >= {table for table, _ in self.flows}
        return found if is_whole or autograd.are_finite(found) else None


def _changing(saved: Sequence[object], constants: Sequence[object]) -> list[Tensor]:
    """The memory of the saved tensors, apart from that of the constants."""
    known, found = [x for x in constants if isinstance(x, Tensor)], []
    for x in saved:
        if isinstance(x, Tensor) and not any(internals.shares_storage(x, y) for y in known):
            known.append(x)
            found.append(moves.memory_of(x))
    return found


def _backward_moves(
    stage: Stage,
    code: _Code,
    saved: Sequence[object],
    totals: dict[int, Tensor],
    factors: list[tuple[int, Tensor, Tensor]],
) -> list[Move]:
    """`factors` gains each argument whose gradient is deferred, with the logs that will give it."""
    if code.backward is None:
        return []
    ports = [
        p for p, needed in zip(stage.writes, code.halves.differentiable, strict=True) if needed
    ]
    tangents = [totals[port.table][port.rows[:1]][0].contiguous() for port in ports]
    step = [
        moves.load(buffer, totals[port.table], port.rows)
        for buffer, port in zip(tangents, ports, strict=True)
    ]
    sizes_first = sorted(saved, key=torch.is_tensor)
    found, calls = moves.record(code.backward, [*sizes_first, *tangents])
    targets = [*stage.reads, *((k, None) for k in stage.constants)]
    pairs = [(x, *target) for x, target in zip(found, targets, strict=False) if x is not None]
    step += [*calls, *(moves.add(x, totals[k], rows) for x, k, rows in pairs)]
    thin, steps = found[len(targets) :], torch.arange(len(stage.writes[0].rows), device="cpu")
    logs = [x.new_empty(len(steps), *x.shape) for x in thin]
    factors += zip([targets[k][0] for k in code.deferred], logs[::2], logs[1::2], strict=True)
    return step + [moves.store(x, log, steps) for x, log in zip(thin, logs, strict=True)]


class NativeLoop:
    """Compiles a loop's stages when that is due, and keeps the code."""

    def __init__(self) -> None:
        self._variants: dict[Hashable, Sequence[_Code] | None] = {}
        self._timing = Timing()

    def is_due(self) -> bool:
        """Whether to `attempt` now."""
        session = sessions.current.get()
        return session is not None and self._timing.is_due(session.options)

    def attempt(self, loop: Loop, arguments: Sequence[Argument]) -> Sequence[Tensor] | None:
        """The loop's results, or None if it has to run op by op."""
        session = sessions.current.get()
        assert session is not None
        if not _can_repeat(loop, _tensors(arguments)):
            return None
        try:
            codes = self._codes(loop, arguments, session.options)
            return None if codes is None else _call(loop, codes, *arguments)
        except (inductor.Rejected, halves.Unsuitable) as raised:
            self._timing.has_failed |= type(raised) is halves.Unsuitable
            return None
        except Exception as error:  # noqa: BLE001 - Inductor raises errors of every kind
            faults.pass_interrupt(error)
            # An error that the plain steps raise too comes from the user's data.
            outputs = loop.plain(*arguments)
            self._timing.has_failed = True
            faults.survive(error, "loop", "Inductor failed, so a recurrence runs op by op")
            return outputs

    def _codes(
        self, loop: Loop, arguments: Sequence[Argument], options: Options
    ) -> Sequence[_Code] | None:
        trained, tables = inductor.gradients_wanted(arguments), _tensors(arguments)
        starts = trained[: loop.written]
        if any(trained):
            trained[: loop.written] = [tables[k].is_floating_point() for k in range(loop.written)]
        constants = [inductor.signature(arguments[k]) for x in loop.stages for k in x.constants]
        ports = [port for stage in loop.stages for port in (*stage.reads, *stage.writes)]
        shapes = [(port.rows.shape[1:], tables[port.table].shape[1:]) for port in ports]
        key = artifacts.target_for(options.mode), *starts, *trained, *constants, *shapes
        if key in self._variants:
            return self._variants[key]
        if len(self._variants) >= inductor.MAX_COMPILES or not inductor.can_compile(arguments):
            return None
        if not self._timing.has_earned(options):
            return None
        self._timing.spend()
        start = time.perf_counter()
        with inductor.compiling:
            codes = [_Code(stage, arguments, trained, options.mode) for stage in loop.stages]
        if _Run(loop, codes, arguments).cuts_a_gradient():
            return self._variants.setdefault(key, None)
        trial = loop.beginning()
        compiled = functools.partial(trial.as_used, functools.partial(_call, trial, codes))
        agrees = autograd.agree(compiled, functools.partial(trial.as_used, trial.plain), arguments)
        reports.add_time("compile_seconds", start)
        if not agrees:
            faults.warn_once("miscompiled", inductor.MISCOMPILED)
            self._timing.has_failed = True
            return None
        self._variants[key] = codes
        return codes


def _can_repeat(loop: Loop, tables: Mapping[int, Tensor]) -> bool:
    used = {k for x in loop.stages for k in (*x.constants, *(port.table for port in x.reads))}
    tensors = [x for k, x in tables.items() if k in used or k < loop.written]
    device = tensors[0].device
    if not all(x.device == device and x.numel() and _is_addable(x) for x in tensors):
        return False
    return device.type == "cpu" or (device.type == "cuda" and cuda_loop.can_run())


def _repeat(
    device: torch.device, programs: Sequence[Sequence[Move]], order: Tensor, positions: Tensor
) -> None:
    if device.type == "cuda":
        cuda_loop.repeat(device, programs, order, positions)
    else:
        cpu_loop.repeat(programs, order, positions)


def _is_addable(x: Tensor) -> bool:
    return x.dtype in _ADDABLE or not (x.is_floating_point() or x.is_complex())


def _call(loop: Loop, codes: Sequence[_Code], *arguments: Argument) -> Sequence[Tensor]:
    return autograd.call(_Run(loop, codes, arguments).forward, loop.plain, arguments)
