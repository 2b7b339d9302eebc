"""Runs a script as Python would, and prints what fxfuse did with its loops."""

from __future__ import annotations

import argparse
import atexit
import builtins
import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType, TracebackType
from typing import NoReturn

from fxfuse._base import reports
from fxfuse._base.options import is_switched_off
from fxfuse._driver import scripts

_USAGE = "python -m fxfuse [--fuse] [-o NAME=VALUE] (script.py | -m module) [args ...]"
_UNUSED = """fxfuse: the script never called anything that was compiled with fxfuse. Add this line:

    model = torch.compile(model, backend="fxfuse")

or run it with --fuse.
"""


def _fail(message: str) -> NoReturn:
    print(f"python -m fxfuse: error: {message}", file=sys.stderr)
    sys.exit(2)


def _parse(given: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our own flags, and the arguments after the script's name, which are never looked at."""
    parser = argparse.ArgumentParser("python -m fxfuse", _USAGE, __doc__, allow_abbrev=False)
    parser.add_argument("--fuse", action="store_true", help="fuse its loops, with no edit to it")
    scripts.add_option_flag(parser)
    parser.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("script", help="all that follows is passed on to it")
    words = enumerate(zip(["", *given], given, strict=False), 1)
    names = (k for k, (flag, x) in words if x[:1] != "-" and flag not in ("-o", "--option"))
    end = next(names, len(given))
    return parser.parse_args(given[:end]), given[end:]


def _script(path: str, module: ModuleType, fuses: bool) -> CodeType:
    if not os.path.isfile(path):
        _fail(f"cannot find the script {path!r}")
    sys.argv[0], module.__file__ = path, os.path.abspath(path)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    module.__loader__ = loader = SourceFileLoader("__main__", module.__file__)
    try:
        source = loader.get_data(module.__file__)
    except OSError as error:
        _fail(f"cannot read the script {path!r}: {error.strerror}")
    plain = compile(source, module.__file__, "exec", dont_inherit=True)
    return scripts.fused_source(source, plain) if fuses else plain


def _module(name: str, module: ModuleType, fuses: bool) -> CodeType:
    try:
        spec = importlib.util.find_spec(name)
    except ImportError as error:
        if error.name is not None and not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is not None and spec.submodule_search_locations is not None:
        return _module(f"{name}.__main__", module, fuses)
    if spec is None or not isinstance(spec.loader, SourceFileLoader):
        _fail(f"cannot find the source of a module named {name!r}")
    sys.argv[0] = module.__file__ = spec.loader.path
    module.__spec__, module.__package__, module.__loader__ = spec, spec.parent, spec.loader
    code = (scripts.Loader if fuses else SourceFileLoader)(name, spec.loader.path).get_code(name)
    assert code is not None
    return code


def _report(report: reports.Report, fuses: bool, process: int) -> None:
    if os.getpid() == process:
        if not sys.stdout.closed:
            sys.stdout.flush()
        if is_switched_off():
            print("fxfuse: FXFUSE_DISABLE is set, so no loop was fused.", file=sys.stderr)
        else:
            print(f"\n{report}" if fuses or report.calls else _UNUSED, file=sys.stderr)


def _main() -> None:
    flags, arguments = _parse(sys.argv[1:])
    if flags.option and not flags.fuse:
        _fail("--option needs --fuse")
    try:
        options = scripts.options_from(flags.option)
    except ValueError as error:
        _fail(str(error))
    if flags.fuse:
        scripts.fuse_imports()
    # Pickle and the workers of a DataLoader look for the script's classes in this module.
    sys.modules["__main__"] = module = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __cached__=None, __annotations__={})
    sys.argv[1:] = arguments
    try:
        code = (_module if flags.m else _script)(flags.script, module, flags.fuse)
        with reports.listening() as report:
            atexit.register(_report, report, flags.fuse, os.getpid())
            scripts.run(code, vars(module), options) if flags.fuse else exec(code, vars(module))
    except (Exception, KeyboardInterrupt):
        _show_as_python_would()
        raise


def _show_as_python_would() -> None:
    """The exception goes on up to the interpreter, which also chooses the exit status."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        scripts.hide_own_frames(error)
        hook(kind, error, error.__traceback__)

    sys.excepthook = show


if __name__ == "__main__":
    _main()
