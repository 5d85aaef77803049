"""A whole model: the module `main` and the modules that it refers to."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dotfuse.dialects.dims import Dim, blaming, highest, lowest
from dotfuse.dialects.dims.binding import range_text
from dotfuse.dialects.dims.choices import chosen_dims
from dotfuse.dialects.dims.pinning import is_users
from dotfuse.dialects.errors import CompilerError, InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.evaluate import evaluate
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.keys import KEY, Keys
from dotfuse.dialects.ir.lengths import trim_results
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.printer import format_module
from dotfuse.dialects.ir.protocols import Pass, Target
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.mapping import check_files, files_of
from dotfuse.dialects.storage import load_program, save_program
from dotfuse.dialects.text.parser import parse_module

PassObserver: TypeAlias = Callable[[Pass, "Program"], None]


@dataclass(frozen=True)
class Source:
    """The ONNX model that a program was imported from, so that another runtime can judge it."""

    model: Any
    """Its path, or the ModelProto if it has no file."""
    data_folder: Path | None
    """Where its external data is, if that is not beside its file."""
    constants: Mapping[str, Array]
    """The inputs that the import turned into constants."""


class Program:
    """A model that can be inspected, edited, evaluated and compiled.

    `parse_onnx` and `parse_text` return one, and `Program()` makes an empty one to build on.
    `str(program)` is its text form. Two programs are equal if they have the same instructions and
    the same weights.
    """

    def __init__(self, main: Module | None = None) -> None:
        self._main = Module("main") if main is None else main
        self._compiled = False
        self._keys = Keys()
        self.context: Any = None
        self.source: Source | None = None

    def get_main_module(self) -> Module:
        """Returns the module `main`, whose parameters and results are those of the program."""
        return self._main

    def create_module(self, name: str) -> Module:
        """A new module, which is part of the program while an instruction refers to it."""
        return Module(name)

    @property
    def modules(self) -> list[Module]:
        """Every module, `main` first."""
        return self._main.walk()

    def get_parameter(self, name: str) -> Instruction | None:
        return self._main.get_parameter(name)

    def get_parameter_shapes(self) -> dict[str, Shape]:
        """Returns the shape of each input, by its name."""
        return self._main.get_parameter_shapes()

    def get_output_shapes(self) -> list[Shape]:
        """Returns the shape of each output, in order."""
        return self._main.get_output_shapes()

    def get_output_names(self) -> list[str]:
        """Returns the name of each output, in order."""
        return list(self._main.result_names)

    @property
    def dims(self) -> dict[str, Dim]:
        """The open dimensions of the inputs, as a dict from each name to its `Dim`."""
        return {dim.name: dim for dim in self._main.dims}

    def with_dims(self, dims: Mapping[str, int | Dim]) -> Program:
        """Returns a copy with some dimensions pinned or narrowed.

        `dims` maps the name of an open dimension to a number, or to a `Dim` within its range.
        """
        self.check_valid()
        own = self.dims
        values = chosen_dims(dims, own)
        for name, value in values.items():
            if not own[name].min <= lowest(value) <= highest(value) <= own[name].max:
                raise InputError(f"the dimension {own[name]} must be {range_text(own[name])}")
        return self._like(self._main.copy(dims=values))

    def eval(self, parameters: Mapping[str, Any] | None = None) -> list[Array]:
        """Runs the program, and returns its outputs as a list of numpy arrays.

        `parameters` maps the name of each input to an array. The numpy reference does the work,
        unless the method `compile` has compiled this program for a device.
        """
        self.check_valid()
        if self.get_parameter(KEY):
            parameters = self._keys.supply(parameters or {})
        arguments = bind_arguments(self.get_parameter_shapes(), parameters or {})
        results = evaluate(self._main, arguments, self.context)
        copies = [np.array(result, order="C") for result in results]
        check_files(files_of(self._main))
        return trim_results(self.get_output_names(), copies)

    def apply(self, passes: Iterable[Pass], observe: PassObserver | None = None) -> None:
        """Runs these passes on the program in order, and validates it after each."""
        self.check_valid()
        files = files_of(self._main)  # A pass may leave no view of a file that it has read.
        measured = set(self._main.measured_dims)
        for current in passes:
            with blaming(f"the pass '{current.name}'", is_users=is_users(current)):
                _apply(current, self._main, set())
            check_files(files)
            if (invalid := self.validate()) is not None:
                raise CompilerError(f"after pass '{current.name}', {_misuse(invalid)}")
            if measured and (lost := measured.intersection(self._main.dims)):
                raise CompilerError(f"after pass '{current.name}', nothing defines {lost.pop()}")
            if observe is not None:
                observe(current, self)

    def compile(self, target: Target, observe: PassObserver | None = None) -> None:
        """Compiles the program in place, so that `eval` runs on the target from then on.

        `target` is a result of `get_target`, or a `Target` of your own. To keep the program as it
        is and get a file, use the function `compile` instead.
        """
        if self._compiled:
            raise InputError("the program is already compiled; compile a copy made before that")
        self.apply(target.passes, observe)
        self.context = copy.deepcopy(target.context)
        for module in self.modules:
            for instruction in module:
                instruction.op.finalize(self.context)
        self._compiled, self.source = True, None

    def is_compiled(self) -> bool:
        return self._compiled

    def validate(self) -> Instruction | None:
        """Returns the first instruction that uses a later value or another module's, or None."""
        faults = (module.validate() for module in self.modules)
        return next((fault for fault in faults if fault is not None), None)

    def check_valid(self) -> None:
        """Raises if `validate` finds a fault, or a file with its weights was written over."""
        if (invalid := self.validate()) is not None:
            raise InputError(f"the program is not valid: {_misuse(invalid)}")
        check_files(files_of(self._main))

    def sort(self) -> Program:
        """Puts the instructions in a standard order, in place, and returns the program.

        Two programs that hold the same graph, but were built in different orders, are equal once
        both are sorted.
        """
        for module in self.modules:
            module.sort()
        return self

    def save(self, path: PathLike) -> None:
        """Writes the program and its weights to one file, which usually ends in `.dfp`."""
        self.check_valid()
        save_program(self._main, path)

    @staticmethod
    def load(path: PathLike) -> Program:
        """Returns the program that `save` wrote. Its weights are checked, then memory-mapped."""
        return Program(load_program(path))

    def copy(self) -> Program:
        """Returns a copy that can be changed on its own. The two share their read-only weights."""
        self.check_valid()
        return self._like(self._main.copy())

    def _like(self, main: Module) -> Program:
        copied = Program(main)
        copied._compiled, copied.context = self._compiled, copy.deepcopy(self.context)
        copied.source = self.source
        return copied

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Program:
        return self.copy()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._main == other._main

    def __str__(self) -> str:
        return format_program(self)


def parse_text(
    text: str, source: str = "", weights: Callable[[int, Shape], Array] | None = None
) -> Program:
    """Parses the text form, which `str(program)` and `dotfuse read` print, into a `Program`.

    `source` is the name that error messages use for the text, such as the path of its file.
    """
    return Program(parse_module(text, source, weights))


def format_program(program: Program, *, full: bool = False, origins: bool = False) -> str:
    """`full` writes the weights too, and `origins` the nodes that each instruction came from."""
    return format_module(program.get_main_module(), full=full, origins=origins)


def _apply(current: Pass, module: Module, done: set[int]) -> None:
    """Submodules first, so that the last pass of a target sees a finished `main`."""
    if module.bypass or id(module) in done:
        return
    done.add(id(module))
    for instruction in module:
        for submodule in instruction.modules:
            _apply(current, submodule, done)
    current.apply(module)


def _misuse(instruction: Instruction) -> str:
    fault = "uses a value that comes later or is in another module"
    if instruction.module is not None and instruction.module.measures:
        fault += ", or a dimension that is measured later or twice"
    return f"{instruction.describe()} {fault}"
