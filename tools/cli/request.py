"""What the shared flags ask for: the model and its inputs."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from dotfuse.dialects.dims import Dim, Sizes, dims_in, is_open, typical
from dotfuse.dialects.dims.binding import Binder, SizeError
from dotfuse.dialects.dims.choices import chosen_dims
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.generate import generate_arguments
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.interface import binder_of
from dotfuse.dialects.ir.protocols import Pass
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.program import Program
from dotfuse.dialects.state import keep_state
from dotfuse.tools.arrays import fit_inputs, input_files, read_inputs
from dotfuse.tools.cli.compiling import (
    PRECISION_FLAGS,
    PRECISION_OPTIONS,
    TARGET_FLAGS,
    Compiling,
    sample_files,
)
from dotfuse.tools.cli.console import Console
from dotfuse.tools.cuts import trim
from dotfuse.tools.models import Choices, companions_of, first_dims, kind_of, open_model
from dotfuse.tools.ranges import Range
from dotfuse.tools.steps import Steps, describe_functions
from dotfuse.tools.sweeps import sizes_near

if TYPE_CHECKING:  # Running a .vmfb must not need the compiler.
    from dotfuse.runtime.executable import Executable
    from dotfuse.runtime.signature import Specialization

_MODEL_FLAGS = ("state", "trim", "apply_pass", *TARGET_FLAGS)


class Request(Compiling):
    def __init__(self, options: Namespace, console: Console) -> None:
        super().__init__(options, console)
        self.is_compiled = kind_of(options.model) == "vmfb"
        self.input_shapes = _input_shapes(options.input_dim)
        self._given = read_inputs(options.input)
        self._choices = Choices(
            _dims(options.dim), self.input_shapes, options.batch, bool(options.state)
        )

    @cached_property
    def programs(self) -> list[Program]:
        """One for each combination of sizes, trimmed and with the named passes applied."""
        return self._open()

    @property
    def program(self) -> Program:
        if len(self.programs) > 1 and not self._given:
            raise InputError(f"{self.options.command} takes one size for each --dim")
        return self.choose(self.programs)

    def programs_like(self, executable: Executable) -> list[Program]:
        """The model at each shape that the file has, unless the flags give shapes."""
        options, entries = self.options, executable.signature.specializations
        if kind_of(options.model) != "onnx":
            return self.programs
        if entries[0].state:  # Its functions serve one program, and the last takes any prompt.
            self._choices.are_inputs_examples = True
            return self._open(entries[-1] if entries[-1].is_for_empty_state else entries[0])
        if options.dim or options.batch or options.input_dim or options.input:
            is_one_open_function = len(entries) == 1 and entries[0].dims
            return self._open(entries[0]) if is_one_open_function else self.programs
        return [self._open(entry)[0] for entry in entries]

    def choose(self, programs: Sequence[Program]) -> Program:
        """The one that the given inputs fit."""
        choices = [(x.get_parameter_shapes(), binder_of(x.get_main_module())) for x in programs]
        return programs[self._fitting(choices)]

    def load(self) -> Executable:
        """MODEL, which is a `.vmfb`."""
        from dotfuse.runtime.executable import load

        path, asked = self.options.model, self.options.target
        reason = f"is for compiling, and {path} is compiled already"
        self._refuse((*_MODEL_FLAGS, *PRECISION_FLAGS, *PRECISION_OPTIONS), reason)
        executable = load(path, threads=self.threads)
        if not executable.dims:
            self._refuse(("dim", "batch"), f"{reason}, with no open dimension")
        built_for = executable.signature.target
        self._check_threads(built_for)
        if asked not in (None, built_for) or (self.options.gpu and built_for == "cpu"):
            raise InputError(f"{path} is for {built_for}; compile the model for the other target")
        return executable

    @property
    def threads(self) -> int | None:
        from dotfuse.runtime.opening import MAX_THREADS

        threads: int | None = getattr(self.options, "threads", None)
        if threads is not None and not 1 <= threads <= MAX_THREADS:
            raise InputError(f"--threads takes a number from 1 to {MAX_THREADS}, not {threads}")
        return threads

    def compile_to_run(self, programs: Sequence[Program]) -> Executable:
        """Quantizes and compiles the programs. The result uses the threads of `--threads`."""
        self._check_threads(self.target.name)
        built = self.compile(list(map(self.quantized, programs)))
        return built._placed(None, self.threads) if self.threads else built

    def _check_threads(self, target: str) -> None:
        if self.threads and target != "cpu":
            raise InputError(f"--threads is for the CPU, and this runs on {target}; leave it out")

    def given_for(self, program: Program) -> dict[str, Array]:
        """The inputs of `--input`, `--fill0` and `--fill1`. A filled one has typical sizes."""
        shapes = program.get_parameter_shapes()
        if program.dims:
            sizes = binder_of(program.get_main_module()).complete(self._asked(shapes))
            shapes = {name: shape.with_dims(sizes.by_name) for name, shape in shapes.items()}
        return self._given_inputs(shapes)

    def _given_inputs(self, shapes: Mapping[str, Shape]) -> dict[str, Array]:
        inputs = fit_inputs(self._given, shapes)
        for value, names in enumerate((self.options.fill0, self.options.fill1)):
            for name in (name.removeprefix("@") for name in names):
                if name not in shapes or name in inputs:
                    free = ", ".join(other for other in shapes if other not in inputs) or "none"
                    raise InputError(
                        f"--fill{value} cannot set {name}; the inputs left are: {free}"
                    )
                inputs[name] = np.full(shapes[name].lens, value, shapes[name].dtype.numpy)
        if self.options.trim:  # An input may have been trimmed away with its users.
            inputs = {name: array for name, array in inputs.items() if name in shapes}
        return inputs

    def steps_for(self, model: Program | Executable, setting: Mapping[str, int] = {}) -> Steps:
        """For a model that keeps a state. `setting` is one of `settings_of`."""
        functions = (
            describe_functions(model)
            if isinstance(model, Program)
            else model.signature.specializations
        )
        first = functions[-1] if functions[-1].is_for_empty_state else functions[0]
        own = {dim.name: dim for dim in functions[0].dims}
        given = fit_inputs(self._given, first.input_shapes)
        pinned = {name: typical(x) for name, x in setting.items() if x != own.get(name)}
        if self.options.fill0 or self.options.fill1:
            inputs = Steps(functions, given, self.options.seed, pinned).first().inputs
            given = self._given_inputs({name: Shape.of(x) for name, x in inputs.items()})
        return Steps(functions, given, self.options.seed, pinned)

    def not_given(self, inputs: Mapping[str, Array]) -> list[str]:
        """The names of those that were generated."""
        given = self._given_inputs({name: Shape.of(array) for name, array in inputs.items()})
        return [name for name in inputs if name not in given]

    def entry_of(self, executable: Executable) -> Specialization:
        """The function that the given inputs fit, or with none given the first."""
        entries = executable.signature.specializations
        return entries[self._fitting([(entry.input_shapes, entry.binder()) for entry in entries])]

    def settings_of(self, entry: Specialization) -> list[dict[str, int]]:
        """For each combination that the flags ask for, a size or a range of each open dimension."""
        own = {dim.name: dim for dim in entry.dims}
        chosen: list[dict[str, int | Dim]] = [{}]
        if self.is_compiled:  # A model's dimensions have been chosen by now.
            firsts = first_dims(entry.input_shapes)
            chosen = self._choices.combinations(self.options.model, own, firsts) if own else [{}]
        asked = self._asked(entry.input_shapes)
        decided = dims_in(n for name in asked for n in entry.input_shapes[name].lens)
        settings = []
        for dims in chosen:
            setting = {**own, **chosen_dims(dims, own)}
            pinned = {name: size for name, size in setting.items() if not is_open(size)}
            sizes = entry.binder().complete(asked, pinned) if own else Sizes()
            settings.append(setting | {dim.name: sizes[dim] for dim in decided})
        return settings

    def inputs_for(self, entry: Specialization, setting: Mapping[str, int]) -> dict[str, Array]:
        """The inputs that were given, and generated ones for the rest, at the setting's sizes."""
        sizes = sizes_near(entry, setting)
        shapes = {x.name: x.shape.with_dims(sizes.by_name) for x in entry.inputs}
        inputs = generate_arguments(
            shapes,
            self._given_inputs(shapes),
            self.options.seed,
            limits={x.name: sizes[x.safe_limit] for x in entry.inputs if x.safe_limit is not None},
            positive=[x.name for x in entry.inputs if x.positive],
        )
        return bind_arguments(shapes, inputs)

    def check_output(self, path: Path) -> None:
        """Refuses now, before long work, a path that could not or should not be written."""
        if path.is_dir() or not path.parent.is_dir():
            problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise InputError(f"cannot write {path}: {problem}")
        self.keep_inputs([path])

    def keep_inputs(self, outputs: Iterable[Path]) -> None:
        """Refuses to write or remove a file that the command reads, under any of its names."""
        for output in filter(Path.is_file, outputs):
            for source, role in self._sources():
                if source.exists() and output.samefile(source):
                    raise InputError(f"{output} is {role}; write somewhere else")

    def _sources(self) -> Iterator[tuple[Path, str]]:
        options = self.options
        yield options.model, "the model itself"
        yield from (
            (path, f"the weights of {options.model}") for path in companions_of(options.model)
        )
        for flag in ("input", "against"):
            yield from (
                (path, f"read by --{flag}") for path in input_files(getattr(options, flag, ()))
            )
        yield from ((path, "read by --calibration") for path in sample_files(options.calibration))
        for flag in ("tuning", "compiled"):
            if path := getattr(options, flag, None):
                yield path, f"read by --{flag}"

    def _open(self, like: Specialization | None = None) -> list[Program]:
        options, passes = self.options, _passes(self.options.apply_pass)
        self.console.phase(f"reading {options.model}")
        opened = open_model(options.model, self._choices, self._given, like)
        programs = [trim(program, options.trim) if options.trim else program for program in opened]
        for program in programs:
            program.apply(passes)
            if options.state:
                keep_state(program, _ties(options.state))
        return programs

    def _asked(self, shapes: Mapping[str, Shape]) -> dict[str, Sequence[int]]:
        """The lengths that `--input` and `--input-dim` give to these inputs."""
        given = {name: array.shape for name, array in fit_inputs(self._given, shapes).items()}
        return {name: x for name, x in {**self.input_shapes, **given}.items() if name in shapes}

    def _fitting(self, choices: Sequence[tuple[Mapping[str, Shape], Binder]]) -> int:
        for position, (shapes, binder) in enumerate(choices):
            try:
                binder.complete(self._asked(shapes))
            except SizeError:
                if len(choices) == 1 and binder.sources:
                    raise
            else:
                return position
        if len(choices) == 1 and not self.input_shapes:
            return 0  # Binding the inputs will say which one is wrong.
        listed = (", ".join(f"{name} {shape}" for name, shape in s.items()) for s, _ in choices)
        raise InputError(
            f"the inputs have other shapes than the model takes: {'; or '.join(listed)}"
        )


def _dims(flags: Sequence[tuple[str, list[int] | Range]]) -> dict[str, list[int] | Range]:
    """Sizes that are given for one name add up to a list."""
    dims: dict[str, list[int] | Range] = {}
    for name, given in flags:
        earlier = dims.get(name, [])
        if name in dims and (isinstance(earlier, Range) or isinstance(given, Range)):
            raise InputError(f"--dim gives {name} twice; give it either one range or sizes")
        dims[name] = given if isinstance(given, Range) else [*cast(list[int], earlier), *given]
    return dims


def _ties(flags: Sequence[str]) -> dict[str, str] | None:
    """The pairs of `--state`, or None if it was given alone to pair by the usual names."""
    pairs = [flag.partition("=") for flag in flags if flag]
    if wrong := ["".join(pair) for pair in pairs if not all(pair)]:
        raise InputError(f"--state takes OUTPUT=INPUT or nothing, not {wrong[0]!r}")
    if len({output for output, _, _ in pairs}) < len(pairs):
        raise InputError("--state names an output twice; tie each one once")
    return {output: name for output, _, name in pairs} or None


def _passes(names: Sequence[str]) -> list[Pass]:
    from dotfuse.pipelines.passes import PASSES

    if unknown := [name for name in names if name not in PASSES]:
        raise InputError(f"unknown pass {unknown[0]!r}; use one of {', '.join(PASSES)}")
    return [PASSES[name]() for name in names]


def _input_shapes(words: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """From `@name 1 3 @other 2`."""
    shapes: dict[str, tuple[int, ...]] = {}
    for word in words:
        if word.startswith("@"):
            shapes[word[1:]] = ()
        elif shapes and word.isdecimal():
            shapes[next(reversed(shapes))] += (int(word),)
        else:
            raise InputError(f"--input-dim takes @NAME and then lengths, not {word!r}")
    return shapes
