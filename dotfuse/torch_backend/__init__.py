"""`torch.compile(model, backend="dotfuse")`, for inference. torch finds it by an entry point."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from inspect import CO_VARARGS
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from dotfuse.recent import Recent
from dotfuse.torch_backend.aliases import Aliases
from dotfuse.torch_backend.compiled import Compiled
from dotfuse.torch_backend.export import ExportError, export
from dotfuse.torch_backend.roles import Roles

_KEPT = 16
_log = logging.getLogger("dotfuse")


def compile_graph(
    graph: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., list[Any]]:
    """Compiles on first use, with the sizes open that torch has made symbolic.

    `options` are those of InferenceSession. `mode` chooses among Inductor's strategies, and
    changes nothing here. Parameters are compiled in as weights, and compiled again if they change.
    """
    return _Graph(graph, Roles.of(graph, example_inputs), options or {}).run


class _Graph:
    """The compiles of one graph of torch's. It says why it makes each."""

    def __init__(self, graph: Any, roles: Roles, options: Mapping[str, Any]) -> None:
        self._graph, self._roles, self._options = graph, roles, options
        self._aliases = Aliases(graph)
        self._label, self._first_reason = _origin()
        self._compiled = Recent[Compiled](_KEPT)
        self._last: Compiled | None = None
        self._sets_of_parameters = 1
        self._has_warned = False

    def run(self, *arguments: Any) -> list[Any]:
        found = self._last
        if found is None or not found.fits(arguments):
            found = self._compiled.get(lambda x: x.fits(arguments), lambda: self._make(arguments))
            self._last = found
        return self._aliases.complete(found(arguments), arguments)

    def _make(self, arguments: Sequence[Any]) -> Compiled:
        reason = self._first_reason if self._last is None else self._adapt(self._last, arguments)
        _log.warning("dotfuse compiles %s, since %s", self._label, reason)
        wanted = self._aliases.computed
        try:
            exported = export(self._graph, self._roles.at(arguments), arguments, wanted)
        except ExportError as error:
            if not self._roles.is_open:
                raise
            exported = export(self._graph, self._roles.closed(), arguments, wanted)
            self._roles = self._roles.closed()
            self._warn(f"for each shape, since torch cannot export it open ({error.reason})")
        return Compiled(exported, arguments, self._options)

    def _adapt(self, last: Compiled, arguments: Sequence[Any]) -> str:
        """Why the last compile does not serve. Weights that keep changing become data."""
        roles = self._roles
        if changed := last.changed_weights(arguments):
            if any(isinstance(arguments[i], torch.nn.Parameter) for i in changed):
                self._sets_of_parameters += 1
                if self._sets_of_parameters < _KEPT:
                    return f"{roles.describe(changed)} changed"
                self._warn("with parameters as inputs, which is slower, since they keep changing")
            self._roles = roles.passing(changed)
            return f"{roles.describe(changed)} changed, and will be passed to each call from now on"
        if changed := last.changed_numbers(arguments):
            return f"{roles.describe(changed)} changed, and is compiled in"
        if roles.is_open:
            self._warn("again, since torch's export of it holds only at some sizes")
        return "it is called with new sizes"

    def _warn(self, when: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"dotfuse compiles {self._label} {when}", stacklevel=2)


def _origin() -> tuple[str, str]:
    """The function that torch is tracing, and why. torch has no public way to ask for either."""
    try:
        label = _label_of(torch._guards.TracingContext.get_traced_code())
        failed_guard = torch._dynamo.utils.get_metrics_context()._metrics.get("recompile_reason")
    except (AttributeError, TypeError):
        return "a graph", "torch has traced it"
    if not failed_guard:
        return label, "this is its first call"
    guard = failed_guard.splitlines()[0].split(": ", 1)[-1].partition("#")[0].strip()
    return label, f"torch traced it again when this check failed: {guard}"


def _label_of(traced: Sequence[CodeType]) -> str:
    """The outermost function that is neither torch's own nor a wrapper, which takes `*args`."""
    for code in traced:
        file = Path(code.co_filename)
        if not code.co_flags & CO_VARARGS and not file.is_relative_to(Path(torch.__file__).parent):
            name = code.co_qualname.rpartition("<locals>.")[2]
            return f"{name} ({file.name}:{code.co_firstlineno})"
    return "a module of torch's"
