"""The compiles of one ONNX model: as few as will serve the calls that it gets."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import Dim, NeedsNumberError, blaming
from dotfuse.dialects.dims.binding import SizeError
from dotfuse.dialects.errors import DotfuseError, InputError
from dotfuse.dialects.ir.arguments import lens_of
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.interface import binder_of
from dotfuse.dialects.ir.keys import KEY, KEY_SHAPE, Keys
from dotfuse.dialects.ir.protocols import Target
from dotfuse.dialects.onnx.importer import check_inputs, parse_for_inputs
from dotfuse.dialects.onnx.interface import Declared, required_inputs, shapes_of_inputs
from dotfuse.dialects.onnx.model import Model
from dotfuse.dialects.program import Program
from dotfuse.pipelines.compiler import compile
from dotfuse.pipelines.targets import DeviceTarget
from dotfuse.recent import Recent
from dotfuse.runtime import devices
from dotfuse.runtime.arrays import DeviceArray
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.foreign import AnyArray, Repeat

Inputs: TypeAlias = Mapping[str, Array]
Lengths: TypeAlias = Mapping[str, tuple[int, ...]]
Pattern: TypeAlias = Sequence[int | None]
"""The lengths of an input, with None where any will do."""


@dataclass(frozen=True)
class Build:
    """One compile, with the lengths and the values of inputs that it was made for."""

    patterns: Mapping[str, Pattern]
    values: Mapping[str, bytes]
    compiled: Executable | Program
    """For a target that makes no file, such as `ref`, the program itself."""
    draws: bool
    """Whether the model draws random numbers, and so takes their key as an input."""
    can_submit: bool
    """False if the host must trim a result, or there is no device."""
    is_exact: bool = False
    """Whether every size is pinned, so that no other build could take a call that it refuses."""

    def fits(self, lens: Lengths, inputs: Mapping[str, AnyArray]) -> bool:
        return (
            lens.keys() == self.patterns.keys()
            and all(_matches(lens[name], pattern) for name, pattern in self.patterns.items())
            and all(np.asarray(inputs[name]).tobytes() == x for name, x in self.values.items())
        )


class Builds:
    """A call is served by the first of three builds that can: one with every dimension open, one
    with those pinned whose sizes are needed, and one for just its shapes and for the values of
    small inputs that decide a length.

    It warns once of each reason to pin. Unless it `opens`, it makes only the third kind.
    """

    def __init__(
        self,
        model: Model,
        target: Target,
        prepare: Callable[[Program], object] | None,
        dims: Mapping[str, int | Dim],
        *,
        keep: int,
        opens: bool,
        threads: int | None = None,
    ) -> None:
        self._model, self.target, self._prepare = model, target, prepare
        self._dims, self._opens, self._threads = dict(dims), opens, threads
        check_inputs(model)
        self.declared = {info.name: Declared.of(info) for info in model.proto.graph.input}
        self.required = {info.name for info in required_inputs(model.proto.graph)}
        self._recent = Recent[Build](keep)
        self._last: tuple[Lengths, Build] | None = None
        """The last call's lengths and build, if they alone chose it."""
        self._needed: frozenset[str] = frozenset()
        """The dimensions whose sizes have proved to be needed."""
        self._announced: set[str] = set()
        self._keys = Keys()

    def call(
        self, inputs: Mapping[str, AnyArray], key: Array | None = None, *, submits: bool = False
    ) -> Sequence[AnyArray]:
        """Gives numpy arrays, unless it `submits` and the results can stay on the device."""
        lens = {name: lens_of(name, x) for name, x in inputs.items()}
        try:
            if (last := self._last) is not None and last[0] == lens:
                return self._call(last[1], inputs, key, submits)
            build = self._recent.get(
                lambda x: x.fits(lens, inputs), lambda: self._make(_on_host(inputs))
            )
            results = self._call(build, inputs, key, submits)
        except SizeError as error:
            make = partial(self._make_refused, refusal=error)
            build = self._recent.get(
                lambda x: x.is_exact and x.fits(lens, inputs), lambda: make(_on_host(inputs))
            )
            results = self._call(build, inputs, key, submits)
        self._last = None if build.values else (lens, build)
        return results

    def repeat(self, inputs: Mapping[str, DeviceArray]) -> Repeat | None:
        """The last call, if it had these lengths, and they alone decide all that it does."""
        if (last := self._last) is None or last[0] != {k: x.shape.lens for k, x in inputs.items()}:
            return None
        build, compiled = last[1], last[1].compiled
        if build.draws or not build.can_submit or not isinstance(compiled, Executable):
            return None
        if compiled.signature.specializations[0].inner_dims:
            return None
        return Repeat(compiled, inputs)

    def executables(self) -> list[Build]:
        """The loaded builds that another process could `adopt`."""
        return [x for x in self._recent.items if isinstance(x.compiled, Executable)]

    def adopt(self, builds: Sequence[Build]) -> None:
        """Takes over the builds of an equal session, if this one's device can run them."""
        for build in reversed(builds):
            assert isinstance(build.compiled, Executable)
            try:
                devices.choose(build.compiled.signature.devices, self.device)
            except InputError as error:
                reason = str(error).partition(". ")[0]
                self._announce("moved", f"compiles again on this machine, since {reason}")
            else:
                self._recent.add(replace(build, compiled=self._placed(build.compiled)))

    @cached_property
    def device(self) -> Device | None:
        """The record that was probed. None if the target is not one of dotfuse's devices."""
        if not isinstance(self.target, DeviceTarget):
            return None
        return devices.locate(self.target.present()).device

    def _call(
        self, build: Build, inputs: Mapping[str, Any], key: Array | None, submits: bool
    ) -> Sequence[AnyArray]:
        if build.values:
            inputs = {name: x for name, x in inputs.items() if name not in build.values}
        if build.draws:
            inputs = self._keys.supply(inputs) if key is None else {**inputs, KEY: key}
        if isinstance(build.compiled, Program):
            return build.compiled.eval(_on_host(inputs))
        if submits and build.can_submit:
            return build.compiled.submit(inputs)
        return build.compiled.run(inputs)

    def _make(self, inputs: Inputs) -> Build:
        lens = {name: x.shape for name, x in inputs.items()}
        shapes_of_inputs(self._model.proto.graph, self._dims, lens)  # Raises if they cannot fit.
        if not self._opens:
            return self._make_pinned(inputs)
        try:
            return self._make_open(inputs)
        except SizeError:
            raise
        except Exception as error:  # A user's `prepare` may raise anything.
            reason = str(error) if isinstance(error, DotfuseError) else repr(error)
        build = self._make_pinned(inputs)  # If this fails too, its error is the one to report.
        self._opens = False
        if build.values or any(map(self._varies, inputs)):
            self._announce("closed", f"compiles for each shape, since none can stay open: {reason}")
        return build

    def _make_open(self, inputs: Inputs) -> Build:
        """Each round pins the dimensions whose sizes the last one needed."""
        whole = [x for x in inputs if self.declared[x].dims is None or x not in self.required]
        needed, reasons = self._needed, []
        while True:
            try:
                build = self._make_with(inputs, needed, whole)
                break
            except NeedsNumberError as error:
                if not (names := [name for name in error.dims if name not in needed]):
                    raise
                needed |= frozenset(names)
                reasons.append((", ".join(names), error.culprit or "the compiler"))
        self._needed = needed
        for dims, culprit in reasons:
            self._announce(dims, f"compiles for each size of {dims}, since {culprit} needs it")
        for name in filter(self._varies, whole):
            why = "declares no shape" if name in self.required else "replaces an initializer"
            self._announce(f"input {name}", f"compiles for each shape of '{name}', which {why}")
        return build

    def _make_with(self, inputs: Inputs, pinned: Collection[str], whole: Collection[str]) -> Build:
        """Pins these dimensions, and every length of the inputs `whole`."""
        axes = [
            (dim, length)
            for name, array in inputs.items()
            for dim, length in zip(self.declared[name].dims or (), array.shape, strict=False)
        ]
        sizes = {dim: n for dim, n in reversed(axes) if isinstance(dim, str) and dim in pinned}
        program = parse_for_inputs(
            self._model, inputs, {**self._dims, **sizes}, whole, specializes=False
        )
        lens = {name: x.shape for name, x in inputs.items()}
        # A refusal need not wait for a compile.
        binder_of(program.get_main_module()).bind({**lens, KEY: KEY_SHAPE.lens})
        whole = {*whole, *_constants(program, inputs)}
        fixed = [*pinned, *(dim for x in whole for dim in self.declared[x].dims or ())]
        patterns: dict[str, Pattern] = dict(lens)
        for name in lens.keys() - whole:
            pairs = zip(self.declared[name].dims or (), lens[name], strict=True)
            patterns[name] = [n if dim == n or dim in fixed else None for dim, n in pairs]
        return self._compile(program, inputs, patterns)

    def _make_refused(self, inputs: Inputs, refusal: SizeError) -> Build:
        """ONNX allows some calls that open dimensions do not, such as a broadcast from 1."""
        try:
            build = self._make_pinned(inputs)
        except InputError as error:
            raise refusal from error
        self._announce("refused", f"compiles for each shape that its open build refuses: {refusal}")
        return build

    def _make_pinned(self, inputs: Inputs) -> Build:
        program = parse_for_inputs(self._model, inputs, self._dims)
        build = self._compile(program, inputs, {name: x.shape for name, x in inputs.items()})
        return replace(build, is_exact=True)

    def _compile(self, program: Program, inputs: Inputs, patterns: Mapping[str, Pattern]) -> Build:
        values = {name: inputs[name].tobytes() for name in _constants(program, inputs)}
        if self._prepare is not None:
            with blaming("the function `prepare`", is_users=True):
                self._prepare(program)
        draws = KEY in program.get_parameter_shapes()
        if not isinstance(self.target, DeviceTarget):
            if self.target.name != "ref":
                program.compile(self.target)
            return Build(patterns, values, program, draws, can_submit=False)
        compiled = compile(program, self.target)
        is_whole = len(program.get_output_names()) == len(self._model.proto.graph.output)
        return Build(patterns, values, self._placed(compiled), draws, can_submit=is_whole)

    def _placed(self, executable: Executable) -> Executable:
        """The same file, for this session's device and threads."""
        return executable._placed(self.device, self._threads)

    def _varies(self, name: str) -> bool:
        dims = self.declared[name].dims
        return dims is None or any(isinstance(dim, str) for dim in dims)

    def _announce(self, topic: str, message: str) -> None:
        if topic not in self._announced:
            self._announced.add(topic)
            warnings.warn(f"{self._model.label}: the session {message}", stacklevel=2)


def _on_host(inputs: Mapping[str, AnyArray]) -> Inputs:
    return {name: np.asarray(x) for name, x in inputs.items()}


def _constants(program: Program, inputs: Inputs) -> list[str]:
    """The inputs whose values the import needed."""
    return [name for name in inputs if not program.get_parameter(name)]


def _matches(lens: tuple[int, ...], pattern: Pattern) -> bool:
    pairs = zip(lens, pattern, strict=False)
    return len(lens) == len(pattern) and all(wanted in (None, n) for n, wanted in pairs)
