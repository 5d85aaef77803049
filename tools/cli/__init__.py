"""The command line. Only the command that is asked for is imported, so `--help` is quick."""

from __future__ import annotations

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from dotfuse.tools.cli.console import Console
from dotfuse.tools.cli.flags import build_parser

FAILED_VERIFICATION, BAD_INPUT, FAULT = 1, 2, 3


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and gives its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options = build_parser().parse_args(arguments)
    console = Console(quiet=options.quiet, as_json=options.json)
    # A plain kill would leave scratch folders and drafts behind.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: console.warn(str(message))
            command = import_module(f"dotfuse.tools.cli.{options.command}")
            return int(command.run(options, console) or 0)
    except KeyboardInterrupt:
        console.error("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if options.debug:
            raise
        message, code = _explain(error)
        console.error(message)
        return code
    finally:
        console.end_phase()
        signal.signal(signal.SIGTERM, previous)


def compile_to_vmfb() -> int:
    return main(["compile", *sys.argv[1:]])


def _explain(error: Exception) -> tuple[str, int]:
    from dotfuse.dialects.errors import DotfuseError, InputError, explain_missing

    if isinstance(error, DotfuseError):
        return str(error), BAD_INPUT if isinstance(error, InputError) else FAULT
    if isinstance(error, MemoryError):
        return f"out of memory ({str(error) or 'on the host'}); try smaller dimensions", FAULT
    if isinstance(error, ModuleNotFoundError):
        return explain_missing("this command", error), FAULT
    if isinstance(error, OSError):
        return str(error), FAULT
    return f"dotfuse has a fault of its own: {error!r}; --debug prints the traceback", FAULT
