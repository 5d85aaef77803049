"""Random open graphs in which some dimensions are measured, as late as they can be."""

import random
from dataclasses import dataclass

import numpy as np

import dotfuse as df
from dotfuse.dialects.dims import maximum
from dotfuse.dialects.ir.builtins import Parameter
from tests.fuzz.graphs import ALL_TYPES
from tests.fuzz.open_graphs import OpenCase, Sample
from tests.fuzz.open_rules import open_case_of

T = df.DType


@dataclass
class MeasuredSample:
    """Other inputs for the same results."""

    original: Sample
    inputs: dict

    def __getattr__(self, name):
        return getattr(self.original, name)


class MeasuredCase(OpenCase):
    def parts(self):
        return ()


def measured_case_of(seed, types=ALL_TYPES):
    """A parameter with a measured length becomes the start of a long vector."""
    case, dice = open_case_of(seed, types), random.Random(f"measured {seed}")
    dims = list(case.program.dims.values())
    chosen = dice.sample(dims, dice.randint(1, len(dims)))
    rooms = {
        name: max(1, *(sample.inputs[name].size for sample in case.samples))
        for name, shape in case.program.get_parameter_shapes().items()
        if any(dim in shape.dims for dim in chosen)
    }
    others = [dim for dim in dims if dim not in chosen]
    program = _Measurer(case.program.get_main_module(), chosen, others, rooms, dice).program

    def inputs_of(sample):
        inputs = dict(sample.inputs)
        for name, room in rooms.items():
            inputs[name] = np.zeros(room, inputs[name].dtype)
            inputs[name][: sample.inputs[name].size] = sample.inputs[name].ravel()
        inputs |= {f"size of {x.name}": np.int64([sample.sizes[x.name]]) for x in chosen}
        return inputs | {f"as {x.name}": np.zeros(sample.sizes[x.name], np.int32) for x in others}

    return MeasuredCase(program, [MeasuredSample(x, inputs_of(x)) for x in case.samples])


class _Measurer:
    def __init__(self, main, chosen, others, rooms, dice):
        self.program, self._waiting, self._rooms, self._dice = df.Program(), chosen[:], rooms, dice
        self._build, self._values = df.Builder(self.program.get_main_module()), {}
        self._build.module.requirements = dict(main.requirements)
        for dim in others:
            self._parameter(f"as {dim.name}", T.I32, [dim])
        for old in main:
            if not isinstance(old.op, Parameter):
                self._copy(old)
        for old in main.bound_parameters:
            self._copy(old)
        self._measure(chosen)
        self._build.module.move_instruction(self._values[main.last], self._build.module.end)

    def _copy(self, old):
        if old not in self._values:
            inputs = [self._copy(x) for x in old.inputs]
            self._measure(old.dims)
            if not isinstance(old.op, Parameter):
                self._values[old] = self._build(old.op, *inputs, modules=old.modules)
            elif room := self._rooms.get(old.op.parameter):
                flat = self._parameter(old.op.parameter, old.shape.dtype, [room])
                end = maximum(old.shape.elements, 0)
                start = self._build("slice", flat, axes=[0], starts=[0], ends=[end])
                self._values[old] = self._build.reshape(start, old.shape.lens)
            else:
                self._values[old] = self._parameter(
                    old.op.parameter, old.shape.dtype, old.shape.lens
                )
        return self._values[old]

    def _parameter(self, name, dtype, lens):
        return self._build.module.add_parameter(name, df.Shape(dtype, lens))

    def _measure(self, dims):
        """The count is made to depend on a recent value, which fusion must then keep apart."""
        build = self._build
        for dim in [dim for dim in self._waiting if dim in dims]:
            self._waiting.remove(dim)
            count = self._parameter(f"size of {dim.name}", T.I64, [1])
            tensors = [x for x in self._values.values() if not x.shape.is_tuple]
            if tensors:
                x = build.convert(self._dice.choice(tensors[-4:]), T.BOOL)
                flag = build.reshape(build("reduce_any", x, axes=range(x.shape.rank)), [1])
                count = build("max", count, build("neg", build.convert(flag, T.I64)))
            build("measure", count, lengths=[dim])
