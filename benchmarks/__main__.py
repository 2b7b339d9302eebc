"""Times each program: eager, stock torch.compile, fxfuse, and the expert's rewrite."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import timing
from benchmarks.programs import BATCHES, GROUPS

_SETS = GROUPS | BATCHES
_PROGRAMS = {program.__name__: program for members in _SETS.values() for program in members}
#: The ways that go through stock torch.compile.
_STOCK = ("expert compiled", "stock")
_COLUMNS = {
    "step": ("step ms", 1e3),
    "forward": ("forward ms", 1e3),
    "backward": ("backward ms", 1e3),
    "first": ("first call s", 1),
    "compile": ("compile s", 1),
    "megabytes": ("peak MB", 1),
}


def _measure(name: str, ways: list[str], size: str, device: str) -> dict:
    torch.manual_seed(0)
    program = _PROGRAMS[name](getattr(_PROGRAMS[name], size)).to(device)
    runs = {
        "eager": program,
        "stock": torch.compile(program),
        "fxfuse": torch.compile(program, backend="fxfuse"),
        "expert": program.expert,
        "expert compiled": torch.compile(program.expert),
    }
    return timing.measure(program, {way: runs[way] for way in ways}, device)


def _in_new_process(name: str, ways: list[str], options, limit: float | None = None) -> dict:
    """Measures from a cold compile cache. Only a run with a `limit` may hang or fail."""
    job = json.dumps([name, ways, options.size, options.device])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        try:
            child = subprocess.run(
                [sys.executable, "-m", "benchmarks", "--job", job],
                env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache},
                capture_output=True,
                text=True,
                timeout=limit,
            )
        except subprocess.TimeoutExpired:
            return {way: {"timeout": limit} for way in ways}
    if child.returncode and limit is not None:
        return {way: {"error": child.stderr} for way in ways}
    if child.returncode:
        sys.exit(child.stderr)
    return json.loads(child.stdout.splitlines()[-1])


def _step(found: dict) -> str:
    if "timeout" in found:
        return f"timeout ({found['timeout']:g} s)"
    return "fails" if "error" in found else f"{found['step'] * 1e3:.2f}"


def _details(results: dict) -> str:
    rows = []
    for name, ways in results.items():
        for way, found in ways.items():
            cells = [] if "step" in found else [_step(found)]
            for field, (_, scale) in () if cells else _COLUMNS.items():
                cells.append("" if found[field] is None else f"{found[field] * scale:.2f}")
            rows.append([name, way, *cells])
    headers = ["program", "way", *(title for title, _ in _COLUMNS.values())]
    return tabulate(rows, headers, "github", disable_numparse=True, stralign="right")


def _summary(results: dict) -> str:
    rows = []
    compiled = [way for way in _STOCK if way in next(iter(results.values()))]
    for name, ways in results.items():
        eager, ours, expert = (ways[way]["step"] * 1e3 for way in ("eager", "fxfuse", "expert"))
        others = [_step(ways[way]) for way in compiled]
        rows.append([name, eager, ours, expert, eager / ours, ours / expert, *others])
    means = [statistics.geometric_mean(row[k] for row in rows) for k in (4, 5)]
    headers = ["program", "eager ms", "fxfuse ms", "expert ms", "eager / fxfuse", "fxfuse / expert"]
    headers += [f"{way} ms" for way in compiled]
    rows.append(["geometric mean", None, None, None, *means, *[None] * len(compiled)])
    return tabulate(rows, headers, "github", floatfmt=".2f")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"programs, or the groups {', '.join(_SETS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", choices=["real", "small"], default="real")
    parser.add_argument("--quick", action="store_true", help="only eager, fxfuse and the expert")
    parser.add_argument("--limit", type=float, default=120, help="seconds for stock torch.compile")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups into this file")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(_measure(*options.job)))
        return
    if unknown := set(options.names) - {*_SETS, *_PROGRAMS}:
        parser.error(
            f"unknown: {', '.join(unknown)}; choose from {', '.join([*_SETS, *_PROGRAMS])}"
        )
    if options.device != "cpu" and not torch.accelerator.is_available():
        parser.error(f"this torch finds no {options.device} device")
    names = [
        program.__name__
        for group, members in _SETS.items()
        for program in members
        if {group, program.__name__} & set(options.names or GROUPS)
    ]
    results = {}
    for k, name in enumerate(names, 1):
        print(f"[{k}/{len(names)}] {name}", file=sys.stderr, flush=True)
        results[name] = _in_new_process(name, ["eager", "fxfuse", "expert"], options)
        for way in () if options.quick else _STOCK:
            results[name] |= _in_new_process(name, [way], options, options.limit)
    print(_summary(results) if options.quick else f"{_details(results)}\n\n{_summary(results)}")
    if options.json:
        setting = {"torch": torch.__version__, "device": options.device, "size": options.size}
        options.json.write_text(json.dumps(setting | {"programs": results}, indent=1) + "\n")
    if options.chart:
        from benchmarks import charts

        charts.speed_ups(results, options.chart)


if __name__ == "__main__":
    main()
