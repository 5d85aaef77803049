"""MIGraphX's Python API on top of dotfuse: `import dotfuse.migraphx as migraphx`."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import dotfuse as df
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.program import format_program
from dotfuse.tools.migraphx import operators
from dotfuse.tools.migraphx.bodies import Body
from dotfuse.tools.migraphx.importing import import_onnx
from dotfuse.tools.migraphx.values import argument as argument
from dotfuse.tools.migraphx.values import create_argument as create_argument
from dotfuse.tools.migraphx.values import dynamic_dimension
from dotfuse.tools.migraphx.values import fill_argument as fill_argument
from dotfuse.tools.migraphx.values import generate_argument as generate_argument
from dotfuse.tools.migraphx.values import shape as shape
from dotfuse.tools.models import kind_of

__version__ = df.__version__
_shape = shape  # instruction_ref has a method of that name.


class op:
    pooling_mode = operators.pooling_mode
    rnn_direction = operators.rnn_direction

    def __init__(self, name: str, **attributes: Any) -> None:
        self._name, self._attributes = name, attributes

    def name(self) -> str:
        return self._name

    def values(self) -> dict[str, Any]:
        """The defaults too, for an operator that dotfuse spells alike."""
        return operators.with_defaults(self._name, self._attributes)


_op = op


class macro:
    def __init__(self, name: str, **options: Any) -> None:
        self._name, self._options = name, options

    def name(self) -> str:
        return self._name

    def options(self) -> dict[str, Any]:
        return dict(self._options)


@dataclass(frozen=True)
class instruction_ref:
    _own: df.Instruction

    def shape(self) -> _shape:
        return _shape.of(self._own.shape)

    def op(self) -> _op:
        return _op(self._own.name, **self._own.op.attributes())

    def name(self) -> str:
        return self._own.name

    def inputs(self) -> list[instruction_ref]:
        return list(map(instruction_ref, self._own.inputs))

    def outputs(self) -> list[instruction_ref]:
        return list(map(instruction_ref, self._own.users))

    def get_literal(self) -> argument:
        if self._own.literal is None:
            raise df.InputError(f"{self._own.describe()} is not a literal")
        return argument(self._own.literal)


@dataclass(frozen=True, repr=False)
class module:
    _body: Body

    @property
    def _own(self) -> df.Module:
        return self._body.module

    def add_parameter(self, name: str, shape: shape) -> instruction_ref:
        return instruction_ref(self._own.add_parameter(name, shape.native(name)))

    def add_literal(self, data: Any) -> instruction_ref:
        return instruction_ref(self._own.add_literal(argument(data).native()))

    def add_instruction(
        self, op: op, args: Sequence[instruction_ref], mod_args: Sequence[module] = ()
    ) -> instruction_ref:
        inputs, bodies = [x._own for x in args], [inner._body for inner in mod_args]
        return instruction_ref(self._body.add(op._name, op._attributes, inputs, bodies))

    def add_macro(
        self, macro: macro, args: Sequence[instruction_ref], mod_args: Sequence[module] = ()
    ) -> list[instruction_ref]:
        return self.insert_macro(instruction_ref(self._own.end), macro, args, mod_args)

    def insert_macro(
        self,
        ins: instruction_ref,
        macro: macro,
        args: Sequence[instruction_ref],
        mod_args: Sequence[module] = (),
    ) -> list[instruction_ref]:
        build, inputs = df.Builder(self._own, ins._own), [self._body.local(x._own) for x in args]
        return [instruction_ref(operators.add_macro(build, macro._name, macro._options, inputs))]

    def add_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        return instruction_ref(self._own.add_return([self._body.local(x._own) for x in args]))

    replace_return = add_return

    def print(self) -> None:
        print(self)

    def __iter__(self) -> Iterator[instruction_ref]:
        return map(instruction_ref, self._own)

    def __repr__(self) -> str:
        return str(self._own)


@dataclass(frozen=True)
class target:
    _own: df.Target


class program:
    def __init__(self, own: df.Program | None = None) -> None:
        self._own = df.Program() if own is None else own

    def get_main_module(self) -> module:
        return module(Body(self._own.get_main_module(), is_main=True))

    def create_module(self, name: str) -> module:
        return module(Body(self._own.create_module(name)))

    def get_parameter_names(self) -> list[str]:
        return list(self._own.get_parameter_shapes())

    def get_parameter_shapes(self) -> dict[str, shape]:
        return {name: shape.of(own) for name, own in self._own.get_parameter_shapes().items()}

    def get_output_shapes(self) -> list[shape]:
        return list(map(shape.of, self._own.get_output_shapes()))

    def is_compiled(self) -> bool:
        return self._own.is_compiled()

    def compile(
        self,
        t: target,
        offload_copy: bool = True,
        fast_math: bool = True,
        exhaustive_tune: bool = False,
    ) -> None:
        """The options change nothing: `run` always copies its data, and no math is narrowed."""
        if not self.is_compiled():
            self._own.compile(t._own)

    def run(self, params: Mapping[str, Any]) -> list[argument]:
        results = list(map(argument, self._own.eval(self._arguments(params))))
        for position, result in enumerate(results):  # Buffers given for offload_copy=False.
            if (buffer := params.get(f"main:#output_{position}")) is not None:
                np.asarray(buffer)[...] = result
        return results

    def run_async(self, params: Any, stream: Any, stream_name: str) -> NoReturn:
        _refuse("run_async, which takes a HIP stream,", "use run, or Executable.submit")

    def to_py(self) -> str:
        """A script that builds this program, as `p`."""
        text = format_program(self._own, full=True).replace("\\", "\\\\").replace("'", "\\'")
        imports = "import dotfuse\nimport dotfuse.migraphx as migraphx\n"
        return f"{imports}\np = migraphx.program(dotfuse.parse_text('''\n{text}\n'''))\n"

    def sort(self) -> program:
        self._own.sort()
        return self

    def print(self) -> None:
        print(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, program) and self._own == other._own

    def __repr__(self) -> str:
        return str(self._own)

    def _arguments(self, params: Mapping[str, Any]) -> dict[str, Array]:
        """Names that are not parameters are ignored, and a scalar comes as a vector of one."""
        shapes = self._own.get_parameter_shapes()
        arrays = {name: np.asarray(params[name]) for name in shapes if name in params}
        scalars = [name for name, x in arrays.items() if x.size == shapes[name].elements == 1]
        return arrays | {name: arrays[name].reshape(shapes[name].lens) for name in scalars}


def get_target(name: str) -> target:
    """`gpu` is the best device present."""
    return target(df.get_target(None if name == "gpu" else name))


def get_onnx_operators() -> list[str]:
    from dotfuse.dialects.onnx import supported_operators

    return sorted({found.name for found in supported_operators() if found.supported})


def parse_onnx(
    filename: PathLike,
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension = dynamic_dimension(1, 1),  # noqa: B008
    dim_params: Mapping[str, dynamic_dimension] | None = None,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    map_dyn_input_dims: Mapping[str, Sequence[dynamic_dimension]] | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    max_loop_iterations: int = 10,
    limit_max_iterations: int = 65535,
    use_debug_symbols: bool = False,
) -> program:
    default = default_dim_value or default_dyn_dim_value
    return program(import_onnx(filename, default, dim_params, map_input_dims, map_dyn_input_dims))


def parse_onnx_buffer(
    filename: bytes,
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension = dynamic_dimension(1, 1),  # noqa: B008
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    map_dyn_input_dims: Mapping[str, Sequence[dynamic_dimension]] | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    external_data_path: str = "",
    use_debug_symbols: bool = False,
) -> program:
    default, folder = default_dim_value or default_dyn_dim_value, external_data_path or None
    return program(import_onnx(filename, default, None, map_input_dims, map_dyn_input_dims, folder))


def save(p: program, filename: PathLike, format: str = "msgpack") -> None:
    """A `.vmfb` if it is compiled for a device, else a saved program, whatever the format."""
    executables = (getattr(found.op, "executable", None) for found in p._own.get_main_module())
    next(filter(None, executables), p._own).save(filename)


def load(filename: PathLike, format: str = "msgpack") -> program:
    if kind_of(Path(filename), by_suffix=False) != "vmfb":
        return program(df.Program.load(filename))
    from dotfuse.pipelines.targets import RunExecutable

    executable, loaded = df.load(filename), df.Program()
    build = df.Builder(loaded.get_main_module())
    inputs = [build(Parameter(*item)) for item in executable.get_parameter_shapes().items()]
    results = build.unpack(build(RunExecutable(executable), *inputs))
    build.module.add_return(results, executable.get_output_names())
    loaded.compile(df.get_target("ref"))
    return program(loaded)


def save_buffer(p: program) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        save(p, path := Path(folder) / "program")
        if len(list(path.parent.iterdir())) > 1:
            _refuse("save_buffer, for weights so large that they need a file,", "use save")
        return path.read_bytes()


def load_buffer(b: bytes) -> program:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (path := Path(folder) / "program").write_bytes(b)
        return load(path)


def quantize_fp16(prog: program, ins_names: Iterable[str] = ("all",)) -> None:
    df.quantize_fp16(prog._own, keep_float=_other_operators(prog, set(ins_names)))


def quantize_bf16(prog: program, ins_names: Iterable[str] = ("all",)) -> None:
    df.quantize_bf16(prog._own, keep_float=_other_operators(prog, set(ins_names)))


def quantize_int8(
    prog: program,
    t: target,
    calibration: Sequence[Mapping[str, Any]] = (),
    ins_names: Iterable[str] = ("dot", "convolution"),
) -> None:
    if set(ins_names) != {"dot", "convolution"}:
        raise df.InputError("quantize_int8 takes only ins_names={'dot', 'convolution'}")
    df.quantize_int8(prog._own, t._own, list(map(prog._arguments, calibration)) or None)


def quantize_fp8(prog: program, t: target, calibration: Sequence[Mapping[str, Any]] = ()) -> None:
    df.quantize_fp8(prog._own, t._own, list(map(prog._arguments, calibration)) or None)


def autocast_fp8(prog: program) -> None:
    """Makes the fp8 parameters and results f32, with converts inside."""
    old, new = prog._own.get_main_module(), df.Module("main")
    build, inputs = df.Builder(new), {}

    def outside(dtype: df.DType) -> df.DType:
        return df.DType.F32 if dtype.is_float and dtype.size == 1 else dtype

    for name, own in old.get_parameter_shapes().items():
        parameter = new.add_parameter(name, own.with_dtype(outside(own.dtype)))
        inputs[name] = build.convert(parameter, own.dtype)
    results = build.inline(old, [inputs[name] for name in sorted(inputs)])
    new.add_return([build.convert(x, outside(x.shape.dtype)) for x in results], old.result_names)
    prog._own = df.Program(new)


def allocate_gpu(s: shape, host: bool = False) -> argument:
    """Like `to_gpu`, it gives host memory, which `run` copies to the device."""
    return fill_argument(s, 0)


def to_gpu(arg: Any, host: bool = False) -> argument:
    return argument(argument(arg).native().copy())


def from_gpu(arg: Any) -> argument:
    return to_gpu(arg)


def gpu_sync() -> None:
    """`run` has waited already."""


def parse_tf(*arguments: Any, **options: Any) -> NoReturn:
    _refuse("parse_tf, the import of TensorFlow graphs,", "convert the model to ONNX")


def argument_from_pointer(shape: shape, address: int) -> NoReturn:
    _refuse("argument_from_pointer, which takes a raw pointer,", "pass the array itself")


def _refuse(what: str, advice: str) -> NoReturn:
    raise df.UnsupportedError(f"{what} is not supported; {advice}")


def _other_operators(prog: program, chosen: set[str]) -> list[str]:
    present = {found.name for inner in prog._own.modules for found in inner if found.inputs}
    return [] if "all" in chosen else sorted(present - chosen - {"@return"})
