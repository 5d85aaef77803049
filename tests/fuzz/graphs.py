"""A random graph that is evaluated as it grows.

Operands are mostly values that exist already, so values are shared and fusion has work to do.
Each value carries a bound on how far a correct target may round it from the reference's.
"""

import math
from dataclasses import dataclass

import numpy as np

import dotfuse as df
from dotfuse.dialects.ir.builtins import Literal
from dotfuse.dialects.ir.evaluate import compute
from dotfuse.dialects.ops.elementwise import Kind
from dotfuse.dialects.ops.numerics import for_arithmetic
from dotfuse.dialects.program import format_program
from dotfuse.tools.cuts import Cut, body, is_source, needed_by
from tests.fuzz.rounding import Rejected, bound_error

T = df.DType
# An error bound says nothing of floats so coarse, so tests/lowering checks each of their values.
_COARSE = (T.F8E8M0, T.F6E2M3, T.F6E3M2, T.F4E2M1)
ALL_TYPES = tuple(dtype for dtype in T if dtype not in (T.TUPLE, *_COARSE))
COMMON_TYPES = (T.F32, T.F32, T.F32, T.F16, T.F16, T.I32, T.I8, T.U8, T.I64, T.BOOL)
LENGTHS = (1, 2, 3, 4, 5, 7, 8, 1, 2, 3, 13, 16, 17, 32, 33, 64, 65, 129)
MAX_ELEMENTS = 1 << 14


@dataclass
class Case:
    program: df.Program
    inputs: dict
    expected: list
    tolerances: list
    """For each output, the error that either side may have: one for all elements, or one each."""
    graph: "Graph"

    def __repr__(self):
        return format_program(self.program, full=True)

    def parts(self):
        return self.graph.parts()

    def complaint(self, results):
        """What is wrong with these results, or None."""
        triples = zip(results, self.expected, self.tolerances, strict=True)
        for position, (got, want, tolerance) in enumerate(triples):
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return f"output {position} is {df.Shape.of(got)}, not {df.Shape.of(want)}"
            a, b = for_arithmetic(got), for_arithmetic(want)
            wrong = (a != b) & ((a == a) | (b == b))
            if np.any(tolerance):
                wrong &= ~(np.abs(a.astype(np.float64) - b) <= 2 * tolerance)
            if wrong.any():
                at = int(wrong.argmax())
                return (
                    f"output {position} has {wrong.sum()} wrong of {a.size}: {a.flat[at]} for "
                    f"{b.flat[at]} at {at}, with {2 * np.max(tolerance):.2g} allowed"
                )
        return None


class Graph:
    declarations = ""
    """The lines that text needs before it can spell this graph's shapes."""

    def __init__(self, random, types):
        self.random, self.types = random, types
        self.program, self.inputs = df.Program(), {}
        self.module = self.program.get_main_module()
        self.values = {}
        self.errors = {}
        """For each value, a bound on its absolute error in any correct implementation."""
        self.results = []
        self.finals = []
        """Outputs that nothing may use."""

    def pick(self, options):
        return self.random.choice(list(options))

    def chance(self, probability):
        return self.random.random() < probability

    def dtype(self, accepts=Kind.ANY):
        common = [dtype for dtype in COMMON_TYPES if dtype in self.types]
        pool = common if self.chance(0.7) else self.types
        return self.pick([t for t in pool if Kind.of(t) in accepts] or [T.F32])

    def lens(self, rank=None, most=2048):
        rank = self.pick((0, 1, 1, 2, 2, 2, 3, 3, 4, 5)) if rank is None else rank
        lens = [self.pick(LENGTHS) for _ in range(rank)]
        while math.prod(lens) > most:
            lens[lens.index(max(lens))] = self.pick((1, 2, 3))
        if lens and self.chance(0.02):
            lens[self.random.randrange(rank)] = 0
        return tuple(lens)

    def source(self, values, literal=None):
        """A parameter or a literal with these values."""
        values = np.asarray(values)
        if self.chance(0.35) if literal is None else literal:
            added = self.module.add_instruction(Literal(values))
        else:
            name = f"p{len(self.inputs)}"
            added = self.module.add_parameter(name, df.Shape.of(values))
            self.inputs[name] = values
        self.values[added], self.errors[added] = values, 0.0
        return added

    def ones(self, shape):
        return self.source(np.ones(shape.lens, shape.dtype.numpy), literal=True)

    def fresh(self, dtype, lens, literal=None):
        values = df.generate_argument(df.Shape(dtype, lens), self.random.randrange(1 << 16))
        if dtype.is_float and self.chance(0.3):  # Ties, zeros and halves.
            values = np.asarray(np.rint(for_arithmetic(values) * 6) / 2).astype(dtype.numpy)
        elif dtype.is_float and dtype.size > 1 and values.size and self.chance(0.05):
            for special in (np.nan, np.inf, -np.inf):
                values.flat[self.random.randrange(values.size)] = special
        elif dtype.is_integer and dtype.size > 1 and self.chance(0.2):
            values = np.asarray(values * np.asarray(dtype.limits[1] // 255, dtype.numpy))
        return self.source(values, literal)

    def value(self, accepts=Kind.ANY, *, exact=False, ranks=range(6)):
        """Most often a recent value that suits, else a new one."""
        suitable = [
            found
            for found in self.results
            if Kind.of(found.shape.dtype) in accepts
            and found.shape.rank in ranks
            and not (exact and self.errors[found])
        ]
        if suitable and self.chance(0.9):
            return suitable[-1] if self.chance(0.6) else self.pick(suitable)
        lens = self.lens()
        lens = lens if len(lens) in ranks else self.lens(self.pick(ranks))
        self.results.append(self.fresh(self.dtype(accepts), lens, literal=self.chance(0.1)))
        return self.results[-1]

    def operand(self, dtype, lens, *, exact=False):
        """A value of that shape: an existing one, or a new one seen through a view."""
        lens, shape = tuple(lens), df.Shape(dtype, lens)
        usable = [x for x in self.results if not (exact and self.errors[x])]
        alike = [x for x in usable if (x.shape.dtype, x.shape.elements) == (dtype, shape.elements)]
        way = self.pick(("shared", "shared", "broadcast", "transposed", "sliced", "plain"))
        if way == "shared" and alike:
            return self.reshape(self.pick(alike), lens)
        if way == "broadcast":
            kept = [n if self.chance(0.5) else 1 for n in lens][self.random.randint(0, len(lens)) :]
            return self.add("multibroadcast", self.fresh(dtype, kept), out_lens=lens)
        if way == "transposed":
            order = self.random.sample(range(len(lens)), len(lens))
            stored = self.fresh(dtype, [lens[order.index(axis)] for axis in range(len(lens))])
            return self.add("transpose", stored, permutation=order)
        if way == "sliced" and lens:
            axis = self.random.randrange(len(lens))
            larger = self.fresh(dtype, [n + 3 * (i == axis) for i, n in enumerate(lens)])
            return self.add("slice", larger, axes=[axis], starts=[1], ends=[lens[axis] + 1])
        return self.fresh(dtype, lens)

    def reshape(self, x, lens):
        same = x.shape.lens == tuple(lens)
        return x if same else self.add("reshape", x, dims=lens, allow_zero=0 in lens)

    def add(self, name, *inputs, modules=(), rounds=False, **attributes):
        """Adds an instruction and evaluates it. `rounds` says that its arithmetic is inexact."""
        try:
            op = df.make_op(name, **attributes)
            added = self.module.add_instruction(op, *inputs, modules=modules)
        except df.ShapeError as error:
            raise Rejected from error
        if added.shape.elements > MAX_ELEMENTS:
            raise Rejected
        self.values[added] = compute(added, [self.values[x] for x in inputs])
        errors = [self.errors[x] for x in inputs]
        rounds = rounds and added.shape.dtype.is_float
        if rounds or any(errors):
            self.errors[added] = bound_error(added, self.values, errors, rounds)
        else:
            self.errors[added] = 0.0
        return added

    def grow(self, rule):
        before, results = set(self.module), list(self.results)
        try:
            added = rule(self)
            self.results += added if isinstance(added, list) else [added]
        except Rejected:
            self.results = results
            for instruction in reversed(self.module):
                if instruction not in before:
                    self.module.remove_instruction(instruction)
            self.inputs = {name: self.inputs[name] for name in self.module.get_parameter_shapes()}

    def finish(self):
        outputs = [x for x in self.results if not x.user_count or self.chance(0.1)]
        outputs = outputs + self.finals or [self.value()]
        self.module.add_return(outputs + outputs[:1] * self.chance(0.05))
        return self._case(self.program, self.inputs, self.module.results)

    def parts(self):
        """Smaller cases, smallest first: each value with some of the instructions before it."""
        cuts = []
        for result in body(self.module):
            cone = [x for x in needed_by(self.module, [result]) if not is_source(x)]
            if not result.shape.is_tuple:
                cuts += [(cone[-n:], result) for n in range(1, len(cone) + 1)]
        for instructions, result in sorted(cuts, key=lambda cut: len(cut[0])):
            cut = Cut(instructions, [result])
            yield self._case(cut.program, cut.inputs(self.values), [result])

    def _case(self, program, inputs, results):
        expected = [np.asarray(self.values[x]) for x in results]
        return Case(program, inputs, expected, [self.errors[x] for x in results], self)
