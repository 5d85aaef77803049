"""A random graph with open dimensions, and what the reference gives for it at several sizes."""

import math
import random
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import dotfuse as df
from dotfuse.dialects.dims import MAX_LENGTH, Sizes, is_open
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.evaluate import compute
from dotfuse.dialects.ir.operator import with_dims
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.program import format_program
from dotfuse.pipelines.passes.cleanup import remove_dead_code
from dotfuse.tools.cuts import body
from tests.fuzz.graphs import MAX_ELEMENTS, Case, Graph
from tests.fuzz.rounding import Rejected, bound_error

# Each sample draws its sizes from one of these: empty, single, small, and around a tile's edge.
POOLS = ((0, 0, 1, 4), (1, 1, 1, 2, 4), (0, 1, 2, 3, 5, 7), (1, 2, 9, 15, 16, 17, 33, 64, 65, 130))
_DRAWS = 60
_ROUNDING = {
    *("add", "sub", "mul", "div", "pow", "mod", "fmod", "sqdiff", "prelu", "leaky_relu", "elu"),
    *("gelu", "softmax", "logsoftmax", "layernorm", "batch_norm_inference", "dequantizelinear"),
    *("reduce_sum", "reduce_mean", "reduce_prod", "prefix_scan_sum"),
}


def rounds(op):
    """Whether its arithmetic on floats is inexact."""
    if op.name == "scatter":
        return op.reduction in _ROUNDING
    if op.name == "pooling":
        return op.mode != "max"
    return op.name in _ROUNDING or op.has(Trait.ROOT | Trait.TRANSCENDENTAL)


class Pinned:
    """An open graph built again at fixed sizes, and evaluated as it is.

    A value that is too badly conditioned to compare has an infinite error.
    """

    def __init__(self, sizes):
        self.sizes, self.module = sizes, df.Program().get_main_module()
        self.twins, self.values, self.errors = {}, {}, {}

    def give(self, parameter, array):
        twin = self.module.add_instruction(Literal(array))
        self.twins[parameter], self.values[twin], self.errors[twin] = twin, array, 0.0

    def follow(self, instruction):
        inputs = [self.twins[x] for x in instruction.inputs]
        op = with_dims(instruction.op, self.sizes)
        modules = [module.copy(dims=self.sizes) for module in instruction.modules]
        twin = self.twins[instruction] = self.module.add_instruction(op, *inputs, modules=modules)
        assert twin.shape == instruction.shape.with_dims(self.sizes), instruction.describe()
        self.values[twin] = compute(twin, [self.values[x] for x in inputs])
        errors = [self.errors[x] for x in inputs]
        inexact = rounds(op) and twin.shape.dtype.is_float
        self.errors[twin] = math.inf if math.inf in errors else 0.0
        if (inexact or any(errors)) and math.inf not in errors:
            try:
                self.errors[twin] = bound_error(twin, self.values, errors, inexact)
            except Rejected:
                self.errors[twin] = math.inf
        return self.errors[twin]


@dataclass
class Sample:
    """The inputs of an open program at one size of each dimension."""

    program: df.Program
    sizes: dict
    inputs: dict

    @cached_property
    def _fixed(self):
        main, pinned = self.program.get_main_module(), Pinned(self.sizes)
        with np.errstate(all="ignore"):
            for found in main:
                if isinstance(found.op, Parameter):
                    pinned.give(found, self.inputs[found.op.parameter])
                elif not isinstance(found.op, Return):
                    pinned.follow(found)
        results = [pinned.twins[x] for x in main.results]
        expected = [np.asarray(pinned.values[x]) for x in results]
        return Case(self.program, self.inputs, expected, [pinned.errors[x] for x in results], None)

    @property
    def expected(self):
        return self._fixed.expected

    def complaint(self, results):
        """Of a badly conditioned result, only the shape is compared."""
        triples = zip(results, self.expected, self._fixed.tolerances, strict=True)
        compared = [
            want if error == math.inf and got.shape == want.shape else got
            for got, want, error in triples
        ]
        with np.errstate(all="ignore"):
            found = self._fixed.complaint(compared)
        return found and f"at {self.sizes}, {found}"


@dataclass
class OpenCase:
    program: df.Program
    samples: list

    def __repr__(self):
        return format_program(self.program, full=True)

    def with_program(self, program):
        """Another program, on the same inputs."""
        return OpenCase(program, [Sample(program, x.sizes, x.inputs) for x in self.samples])

    def parts(self):
        """Smaller cases, earliest first: each value, with what it needs."""
        for position, result in enumerate(body(self.program.get_main_module())):
            if not result.shape.is_tuple:
                part = self.program.copy()
                main = part.get_main_module()
                main.add_return([body(main)[position]])
                remove_dead_code(main)
                yield self.with_program(part)


class OpenGraph(Graph):
    """While it grows, it is evaluated at one ordinary size, so that at least that one is valid."""

    def __init__(self, random, types, suffix):
        super().__init__(random, types)
        self.dims = [self._dim(f"{letter}{suffix}") for letter in "abc"[: self.pick((1, 2, 3, 3))]]
        self.base = Pinned({dim.name: self.pick((4, 6, 6, 8)) for dim in self.dims})
        self.size = Sizes(self.base.sizes)
        self.declarations = "".join(
            f"dim {x.name}[min={x.min},max={x.max},typical={x.typical}]\n" for x in self.dims
        )
        self._makers = {}
        """For each parameter, a function from sizes to its value."""
        for dim in self.dims:
            self.fresh(
                df.DType.I32, [dim], literal=False
            )  # A call reads the sizes from its inputs.

    def _dim(self, name):
        low, high = self.pick((0, 0, 0, 1, 2)), self.pick((MAX_LENGTH, MAX_LENGTH, 70, 200))
        typical = self.pick((1, 7, 16, 64, 128, 128, 1 << 20))
        return df.Dim(low, high, min(max(typical, low), high), name=name)

    def length(self):
        a, b = self.pick(self.dims), self.pick(self.dims)
        return self.pick((a + b, a * b, 2 * a, a + 1, 4 * a, a // 2)) if self.chance(0.2) else a

    def lens(self, rank=None, most=2048):
        lens = [self.length() if self.chance(0.5) else n for n in super().lens(rank, most // 4)]
        while self.size[math.prod(lens)] > most:
            lens[lens.index(max(lens, key=self.size.__getitem__))] = self.pick((1, 2, 3))
        return tuple(lens)

    def parameter(self, dtype, lens, make):
        """`make` gives its value from a source of random numbers, its lengths and the sizes."""
        name, seed = f"p{len(self.inputs)}", self.random.getrandbits(32)
        if self.size[math.prod(lens)] > MAX_ELEMENTS:
            raise Rejected
        self._makers[name] = lambda sizes: make(random.Random(seed), sizes.of(lens), sizes)
        added = self.module.add_parameter(name, df.Shape(dtype, lens))
        self.inputs[name], self.errors[added] = self._makers[name](self.size), 0.0
        self.base.give(added, self.inputs[name])
        return added

    def source(self, values, literal=None):
        values = np.asarray(values)
        if not (self.chance(0.35) if literal is None else literal):
            return self.parameter(values.dtype, values.shape, lambda *_: values)
        added = self.module.add_instruction(Literal(values))
        self.errors[added] = self.base.follow(added)
        return added

    def fresh(self, dtype, lens, literal=None):
        if not is_open(*lens):
            return super().fresh(dtype, lens, literal)
        if self.chance(0.2) if literal is None else literal:
            small = super().fresh(dtype, [1 if is_open(n) else n for n in lens], literal=True)
            return self.add("multibroadcast", small, out_lens=lens)

        def make(random, pinned, _):
            fixed = Graph(random, self.types)
            return fixed.values[fixed.fresh(dtype, pinned)]

        return self.parameter(dtype, lens, make)

    def ones(self, shape):
        one = self.source(np.ones((), shape.dtype.numpy), literal=True)
        return self.add("multibroadcast", one, out_lens=shape.lens)

    def reshape(self, x, lens):
        same = x.shape.lens == tuple(lens)
        return x if same else self.add("reshape", x, dims=lens, allow_zero=True)

    def add(self, name, *inputs, modules=(), rounds=False, **attributes):
        op = df.make_op(name, **attributes)
        try:
            added = self.module.add_instruction(op, *inputs, modules=modules)
        except df.ShapeError as error:
            raise Rejected from error
        if not self._takes(self.size) or self.size[added.shape.elements] > MAX_ELEMENTS:
            raise Rejected
        self.errors[added] = self.base.follow(added)
        if self.errors[added] == math.inf:
            raise Rejected
        return added

    def grow(self, rule):
        count, requirements = len(self.module), dict(self.module.requirements)
        super().grow(rule)
        if len(self.module) == count:
            self.module.requirements = requirements

    def finish(self):
        outputs = [x for x in self.results if not x.user_count or self.chance(0.1)]
        self.module.add_return(outputs or [self.value()])
        samples = []
        for sizes in (self.size, *map(self._sizes_from, POOLS)):
            inputs = {name: self._makers[name](sizes) for name in self.inputs}
            samples.append(Sample(self.program, sizes.by_name, inputs))
        return OpenCase(self.program, samples)

    def _takes(self, sizes):
        return all(map(sizes.meet, self.module.requirements))

    def _sizes_from(self, pool):
        """The first valid draw. Later draws leave more of the dimensions as they were."""
        for draw in range(_DRAWS):
            drawn = {x.name: min(max(self.pick(pool), x.min), x.max) for x in self.dims}
            kept = {name: n for name, n in self.base.sizes.items() if self.chance(draw / _DRAWS)}
            sizes = Sizes(drawn | kept)
            largest = max(sizes[x.shape.elements] for x in self.module)
            if largest <= 2 * MAX_ELEMENTS and self._takes(sizes):
                return sizes
        return self.size
