"""An object that lives in a process of its own, so that its crash or hang harms nothing else."""

import contextlib
import faulthandler
import multiprocessing
import pkgutil
import signal
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil

_STACK_SECONDS = 0.2
"""Left to a worker that hangs, to print where."""


class Failed(Exception):
    """The worker raised, died or ran out of time."""


class Unavailable(Failed):
    """Raised in a worker whose engine has no device here."""


@dataclass(frozen=True)
class Call:
    """A class or function named as `module:name`, so that only the worker pays for the import."""

    target: str
    arguments: tuple[object, ...] = ()


class Worker:
    """It is stopped between requests: some engines have threads that spin while idle."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # No GPU runtime survives a fork.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        self._handle = psutil.Process(self._process.pid)
        theirs.close()

    def create(self, call: Call, timeout: float) -> None:
        """Makes the call in the worker, which keeps its result."""
        self._request(call, timeout)

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        """Calls a method of what `create` made."""
        return self._request((method, arguments), timeout)

    def kill(self) -> None:
        kill_tree(self._handle)

    def _request(self, request: object, timeout: float) -> Any:
        try:
            self._handle.resume()
            self._pipe.send(request)
            if not self._pipe.poll(timeout):
                self._handle.send_signal(signal.SIGUSR1)
                self._process.join(_STACK_SECONDS)
                self.kill()
                raise Failed(f"no answer in {timeout:g} s")
            answer = self._pipe.recv()
            self._handle.suspend()
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            self._process.join(timeout)
            raise Failed(f"the process died with exit code {self._process.exitcode}") from None
        if isinstance(answer, Failed):
            raise answer
        return answer


def kill_tree(root: psutil.Process) -> None:
    """Ends a process and whatever it started, such as a compiler."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _serve(pipe: Connection) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    served: object = None
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            request = pipe.recv()
            try:
                if isinstance(request, Call):
                    served, answer = pkgutil.resolve_name(request.target)(*request.arguments), None
                else:
                    method, arguments = request
                    answer = getattr(served, method)(*arguments)
            except Unavailable as error:
                answer = error
            except Exception as error:
                answer = Failed(f"{type(error).__name__}: {error}")
                answer.add_note(traceback.format_exc())
            pipe.send(answer)
