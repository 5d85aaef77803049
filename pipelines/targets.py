"""Targets: the passes for a device, and the way through them to a file.

What needs MLIR is imported where it is used: loading that takes longer than a hit in the cache.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.device import APIS, Ability, Api, Device, F32Products
from dotfuse.dialects.dims import Dim, dims_in
from dotfuse.dialects.errors import DeviceError, InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Measuring
from dotfuse.dialects.ir.protocols import Pass, Target
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.ties import carried_by
from dotfuse.dialects.program import Program
from dotfuse.lowering.kernels.gpu.tiling import Tuning
from dotfuse.pipelines.backends import ARCHITECTURES, BACKENDS
from dotfuse.pipelines.cache import Cache, cache_key
from dotfuse.pipelines.pipeline import fusion_passes, named_passes, optimization_passes
from dotfuse.pipelines.settings import (
    DEFAULT_TIME_LIMIT,
    Progress,
    Settings,
    open_executable,
    silently,
)
from dotfuse.pipelines.state import functions_of
from dotfuse.pipelines.tuning.record import read_tuning
from dotfuse.runtime import devices
from dotfuse.runtime.arrays import DeviceArray
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.signature import Specialization, describe_copied, describe_fallbacks

if TYPE_CHECKING:
    from dotfuse.pipelines.iree.dumps import Dump
    from dotfuse.pipelines.lowered import Lowered

TARGET_NAMES = ("ref", *APIS)


@dataclass(frozen=True)
class ReferenceTarget:
    """Compiles nothing: numpy evaluates the program. Its device is the host."""

    name: str = "ref"
    passes: Sequence[Pass] = ()
    context: object = None

    def copy_to(self, array: Any) -> Array:
        return np.array(array, order="C")

    def allocate(self, shape: Shape) -> Array:
        return np.zeros(shape.lens, shape.dtype.numpy)

    def copy_from(self, array: Array) -> Array:
        return np.array(array, order="C")

    def __str__(self) -> str:
        return "ref (numpy)"


@dataclass(frozen=True)
class Preparation:
    """Slow work on a program before its compile, which a hit in the cache spares too."""

    apply: Callable[[Program], Program]
    key: str
    """All that the result depends on, besides the program and the target."""


@dataclass(frozen=True)
class DeviceTarget:
    settings: Settings
    extra_passes: Sequence[Pass] = ()
    """They run after the optimizations, and before fusion."""
    context: object = None

    @property
    def name(self) -> str:
        return self.device.api

    @property
    def device(self) -> Device:
        return self.settings.device

    @property
    def optimizations(self) -> list[Pass]:
        widens_as_it_loads = self.device.can(Ability.HOST_CODE) and not self.settings.portable
        # Last, since folding constants would undo it.
        halving = named_passes("exact_halves") if widens_as_it_loads else []
        return [*optimization_passes(self.device), *self.extra_passes, *halving]

    @property
    def graph_passes(self) -> list[Pass]:
        """All that run before the program becomes MLIR."""
        return [*self.optimizations, *fusion_passes(self.device)]

    @property
    def passes(self) -> list[Pass]:
        return [_Compile(self)]

    def lower(
        self, programs: Sequence[Program], dump: Dump | None = None, progress: Progress = silently
    ) -> Lowered:
        """Runs the passes on copies of the programs, and builds their MLIR."""
        from dotfuse.pipelines.lowered import Lowered

        progress("optimizing")
        appends = not self.settings.portable
        functions = [
            x for p in programs for x in functions_of(p.get_main_module(), appends=appends)
        ]
        fused, entries = [Program(function.main) for function in functions], []
        for position, (program, function) in enumerate(zip(fused, functions, strict=True)):
            name = f"main_{position}" if position else "main"
            entries.append(Specialization.of(function.main, name, function.carried))
            entries[-1].binder()  # It raises now if no input would give a dimension its size.
            if dump:
                dump.graph("imported", program)
            program.apply(self.graph_passes, dump.after_pass if dump else None)
        progress("lowering to MLIR")
        lowered = Lowered(fused, entries, self.settings)
        for program in programs:
            program.check_valid()  # Its weights may have been written over while they were read.
        if dump:
            dump.mlir(lowered)
        return lowered

    def compile(
        self,
        programs: Sequence[Program],
        *,
        dump: PathLike | None = None,
        cache: bool | Cache = True,
        progress: Progress = silently,
        preparation: Preparation | None = None,
    ) -> Executable:
        """One file for the programs, from the cache if it is there. Every compile comes here."""
        executable = self._executable(programs, dump, cache, progress, preparation)
        if fallbacks := executable.signature.fallbacks:
            warnings.warn(describe_fallbacks(fallbacks), stacklevel=3)
        if copied := describe_copied(executable.signature.specializations[0].state):
            warnings.warn(copied, stacklevel=3)
        return executable

    def _executable(
        self,
        programs: Sequence[Program],
        dump: PathLike | None,
        cache: bool | Cache,
        progress: Progress,
        preparation: Preparation | None,
    ) -> Executable:
        def prepared() -> Sequence[Program]:
            return list(map(preparation.apply, programs)) if preparation else programs

        settings, store, key = self.settings, Cache.default() if cache is True else cache, None
        if store and store.limit and dump is None and not self.extra_passes:
            progress("looking in the cache")
            tuning = {kernel: dict(choices) for kernel, choices in settings.tuning.items()}
            key = cache_key(
                programs,
                settings.devices,
                [settings.portable, tuning, preparation and preparation.key],
            )
        if not store or key is None:
            from dotfuse.pipelines.iree.dumps import Dump
            from dotfuse.pipelines.iree.executables import build_executable

            folder = None if dump is None else Dump(dump)
            return build_executable(self.lower(prepared(), folder, progress), folder, progress)

        def write(path: Path) -> None:
            from dotfuse.pipelines.iree.executables import build_file

            build_file(self.lower(prepared(), None, progress), path, None, progress)

        def open_file(path: Path) -> Executable:
            return open_executable(path, settings)

        return store.find(key, open_file) or store.add(key, write, open_file)

    def copy_to(self, array: Any) -> DeviceArray:
        return DeviceArray.from_host(array, self.present())

    def allocate(self, shape: Shape) -> DeviceArray:
        return DeviceArray.empty(shape, self.present())

    def copy_from(self, array: DeviceArray) -> Array:
        return array.numpy()

    def __str__(self) -> str:
        names = ", ".join(x.name for x in self.settings.devices)
        return f"{self.name} ({names})" + (", with TF32" if uses_tf32(self) else "")

    def present(self) -> Device:
        """The device of this machine that its executables run on."""
        return self.settings.probed or devices.choose(self.settings.devices)


def uses_tf32(compiled: Target | Executable) -> bool:
    """Whether its dots and convolutions may round their f32 operands."""
    if isinstance(compiled, DeviceTarget):
        return any(x.f32_products == "tf32" for x in compiled.settings.devices)
    needs = compiled.signature.devices if isinstance(compiled, Executable) else ()
    return any(x.f32_products == "tf32" for x in needs)


def get_target(
    name: str | None = None,
    *,
    arch: str | Sequence[str] | None = None,
    device: Device | None = None,
    portable: bool = False,
    tf32: bool = False,
    plain_f32: bool = False,
    tuning: PathLike | Tuning | None = None,
    passes: Sequence[Pass] = (),
    time_limit: float = DEFAULT_TIME_LIMIT,
) -> DeviceTarget | ReferenceTarget:
    """Returns a target, which says what device to compile for and how.

    - `name` is `cpu`, `vulkan`, `rocm`, `cuda`, or `ref` for the numpy reference. By default it
      follows from `arch` or `device`, or else from the best device in this machine.
    - `arch` names an architecture that need not be present, such as `sm_90`. For Vulkan and ROCm it
      may list several, which then share one file.
    - `device` is a `Device` to compile for.
    - `portable` leaves the loops of every kernel to IREE. That is slower, but its MLIR is easier to
      read.
    - `tf32` lets a GPU round the operands of f32 dots and convolutions to 11 bits, for speed.
    - `plain_f32` keeps them off the matrix cores for narrower types, where some GPUs otherwise
      compute them [as accurately](kernels.md#f32-on-matrix-cores) from several terms.
    - `tuning` is the path of a record that `dotfuse tune` wrote. By default, the user's own is
      read.
    - `passes` are passes of your own, which run after the optimizations and before fusion.
    - `time_limit` is how many seconds each run of IREE may take.

    It raises `DeviceError` if the target needs a device and this machine has none for it.
    """
    if name is not None and name not in TARGET_NAMES:
        raise InputError(f"unknown target {name!r}; use one of {', '.join(TARGET_NAMES)}")
    if not 0 < time_limit < 1e6:
        raise InputError(f"the time limit is {time_limit}; give from 0 to a million seconds")
    if tf32 and plain_f32:
        raise InputError("tf32 and plain_f32 exclude each other; give one of them")
    chosen = (device,) if device else _architectures(arch) if arch else ()
    if wrong := [found for found in chosen if name not in (None, found.api)]:
        raise InputError(f"{wrong[0].name} belongs to the target {wrong[0].api}, not to {name}")
    if name == "ref":
        return ReferenceTarget(passes=tuple(passes))
    chosen = chosen or (_best(cast("Api | None", name)),)
    card = chosen[0]
    if (tf32 or plain_f32) and not portable:
        chosen = tuple(_multiplying("tf32" if tf32 else "plain", found) for found in chosen)
    tilings = tuning if isinstance(tuning, Mapping) else read_tuning(chosen[0], tuning)
    return DeviceTarget(Settings(chosen, portable, tilings, time_limit, card), tuple(passes))


def _multiplying(way: F32Products, device: Device) -> Device:
    """A device whose kernels would not change stays as it is, and so do its cache and tuning."""
    needed = Ability.TF32 if way == "tf32" else Ability.QUICK_MATRICES
    can = BACKENDS[device.api].completed(device).can(needed)
    return replace(device, f32_products=way if can else "split")


def known_devices(api: Api | None = None) -> list[Device]:
    """Those present whose chips the compiler knows, best first."""
    return [device for device in devices.probe(api) if BACKENDS[device.api].knows(device)]


def _best(api: Api | None) -> Device:
    """A chip that is not known is tried only if its target was named, and has no other."""
    if known := known_devices(api):
        if (first := devices.probe(api)[0]) is not known[0]:
            warnings.warn(
                f"the target {first.api} does not know {first.name} ({first.arch}), "
                f"so this is for {known[0].name} on {known[0].api}",
                stacklevel=3,
            )
        return known[0]
    try:
        return devices.best(api or "cpu")
    except DeviceError as error:
        names = ", ".join(name for name, found in ARCHITECTURES.items() if found.api == api)
        raise DeviceError(f"{error}. To compile without one, give --arch: {names}") from error


def _architectures(arch: str | Sequence[str]) -> tuple[Device, ...]:
    listed = arch.split(",") if isinstance(arch, str) else arch
    aliases = {old: new for backend in BACKENDS.values() for old, new in backend.aliases.items()}
    typed = (name.strip().lower() for name in listed)
    names = dict.fromkeys(part for name in typed for part in aliases.get(name, name).split(","))
    if unknown := [name for name in names if name not in ARCHITECTURES]:
        known = ", ".join([*ARCHITECTURES, *aliases])
        raise InputError(f"unknown --arch {unknown[0]!r}; use one of {known}")
    chosen = tuple(ARCHITECTURES[name] for name in names)
    first, *others = (BACKENDS[device.api] for device in chosen)
    if any(other is not first or not first.shares_files for other in others):
        raise InputError(
            "only ROCm architectures can share a file, or only Vulkan's; "
            "compile once for each --arch"
        )
    return chosen


@dataclass(frozen=True)
class RunExecutable(Measuring):
    """A whole compiled program. Its inputs are the executable's, in order."""

    executable: Executable
    name = "run_executable"

    @property
    def defined(self) -> tuple[Dim, ...]:
        shapes = self.executable.get_output_shapes()
        bound = self.executable.dims
        return dims_in(dim for shape in shapes for dim in shape.dims if dim.name not in bound)

    def infer(self, *inputs: Shape) -> Shape:
        return Shape.tuple_of(self.executable.get_output_shapes())

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        names = self.executable.get_parameter_shapes()
        return tuple(self.executable.run(dict(zip(names, inputs, strict=True))))


@dataclass(frozen=True)
class _Compile:
    """Leaves one instruction in `main`, which holds the executable."""

    target: DeviceTarget
    name: str = "compile"

    def apply(self, module: Module) -> None:
        if module.name != "main":
            return
        if carried_by(module):
            raise InputError("`eval` takes no state; use dotfuse.compile(program, target)")
        executable = self.target.compile([Program(module)])
        for instruction in reversed(module):
            if not isinstance(instruction.op, Parameter):
                module.remove_instruction(instruction)
        build = Builder(module)
        results = build(RunExecutable(executable), *module)
        module.add_return(build.unpack(results), executable.get_output_names())
