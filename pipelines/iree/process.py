"""Running `iree-compile`. It can abort or hang on valid input, so it gets a process and a limit."""

from __future__ import annotations

import ctypes
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from dotfuse.dialects.errors import CompilerError

_PR_SET_PDEATHSIG = 1
_TICK_SECONDS = 2.0


class IreeError(CompilerError):
    """`iree-compile` failed. `log` is all that it printed."""

    def __init__(self, cause: str, log: str = "", *, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.log, self.timed_out = log, timed_out


def iree_compile(
    source: Path,
    output: str,
    flags: Sequence[str],
    time_limit: float,
    tick: Callable[[], None] = lambda: None,
) -> Path:
    """Writes the file `output` beside the source. The folder's name stays out of it.

    `tick` is called every two seconds while IREE works.
    """
    with subprocess.Popen(
        [find_tool("iree-compile"), source.name, *flags, "-o", output],
        cwd=source.parent,
        env=_environment(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=_die_with_parent,
    ) as process:
        try:
            log = _log_of(process, time_limit, tick)
        finally:
            process.kill()
    if process.returncode:
        raise IreeError(_cause(process.returncode, log), log)
    return source.with_name(output)


def _log_of(process: subprocess.Popen[bytes], time_limit: float, tick: Callable[[], None]) -> str:
    deadline = time.monotonic() + time_limit
    while (left := deadline - time.monotonic()) > 0:
        try:
            return process.communicate(timeout=min(left, _TICK_SECONDS))[1].decode(errors="replace")
        except subprocess.TimeoutExpired:
            tick()
    raise IreeError(f"IREE ran past its time limit of {time_limit:g} s", timed_out=True)


def read_module(path: Path) -> ir.Module:
    """Reads a module into the current context, which also verifies it."""
    try:
        return ir.Module.parse(path.read_bytes())
    except ir.MLIRError as error:
        raise IreeError(_cause(1, str(error)), str(error)) from None


def write_module(module: ir.Module | ir.Operation, path: Path) -> Path:
    with path.open("wb") as file:
        module.operation.write_bytecode(file)
    return path


def command_line(source: str, flags: Sequence[str], output: str) -> str:
    return shlex.join(["iree-compile", source, *flags, "-o", output])


def _environment() -> dict[str, str]:
    """IREE hands its linker's command to a shell unquoted, so no folder's name may be in it."""
    search = os.pathsep.join([str(Path(find_tool("iree-lld")).parent), *os.get_exec_path()])
    here = dict.fromkeys(("TMPDIR", "TMP"), os.curdir)
    return {"IREE_LLVM_EMBEDDED_LINKER_PATH": "iree-lld", **os.environ, "PATH": search, **here}


def _cause(status: int, log: str) -> str:
    errors = [line.partition("error: ")[2] for line in log.splitlines() if "error: " in line]
    detail = f": {errors[0][:300]}" if errors else ""
    return (
        f"IREE crashed ({signal.strsignal(-status)}){detail}"
        if status < 0
        else f"IREE failed{detail}"
    )


_die_with_parent = (
    partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if sys.platform == "linux"
    else None
)
