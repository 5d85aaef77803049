"""Random programs of branches and loops, whose values alias each other in every way."""

import random

import numpy as np

import dotfuse as df
from dotfuse.dialects.ir.module import parameter_name

SIDE = 16
MATRIX = df.Shape("i32", (SIDE, SIDE))


def control_flow(seed, depth=2):
    """A program, and its inputs."""
    rng, program = random.Random(seed), df.Program()
    main = program.get_main_module()
    values = [main.add_parameter(name, MATRIX) for name in ("a", "b")]
    values.append(main.add_literal(_matrix(seed)))
    values = _Writer(rng).fill(df.Builder(main), values, depth)
    main.add_return([values[-1], *rng.choices(values, k=2)])
    return program, {"a": _matrix(seed + 1), "b": _matrix(seed + 2)}


def _matrix(seed):
    return np.random.default_rng(seed).integers(-99, 99, MATRIX.lens, np.int32)


class _Writer:
    def __init__(self, rng):
        self.rng, self.modules = rng, 0

    def fill(self, build, values, depth):
        values = list(values)
        for _ in range(self.rng.randint(depth, 4)):
            x, y = self.rng.choice(values[-2:]), self.rng.choice(values)
            match self.rng.randrange(6 if depth else 4):
                case 0:
                    values.append(build("sub", x, y))
                case 1:
                    values.append(build("sub", x, build.transpose(y, [1, 0])))
                case 2:
                    values.append(build("dot", x, y))
                case 3:
                    values.append(build("neg", x))
                case 4:
                    values += self.branch(build, values, depth - 1)
                case 5:
                    values += self.loop(build, values, depth - 1)
        return values

    def branch(self, build, values, depth):
        given, count = self.rng.choices(values, k=3), self.rng.randint(1, 2)
        modules = []
        for _ in range(2):
            inner, parameters = self.module([MATRIX] * len(given))
            inner.module.add_return(self.rng.choices(self.fill(inner, parameters, depth), k=count))
            modules.append(inner.module)
        corner = build("slice", self.rng.choice(values), axes=[0, 1], starts=[0, 0], ends=[1, 1])
        flag = build.elementwise("greater", build.reshape(corner, ()), 0)
        return build.unpack(build("if", flag, *given, modules=modules))

    def loop(self, build, values, depth):
        carried, trips = self.rng.randint(1, 3), self.rng.randrange(4)
        given = self.rng.choices(values, k=carried + 1)
        inner, (left, *parameters) = self.module([df.Shape("i32"), *[MATRIX] * len(given)])
        computed = self.fill(inner, parameters, depth)
        left = inner.elementwise("sub", left, 1)
        again = inner.elementwise("greater", left, 0)
        inner.module.add_return([again, left, *self.rng.choices(computed[-4:], k=carried)])
        start = build.literal(np.array(trips > 0)), build.literal(np.array(trips, np.int32))
        loop = build("loop", *start, *given, modules=[inner.module], carried=carried + 1)
        return build.unpack(loop)[1:]

    def module(self, shapes):
        self.modules += 1
        module = df.Module(f"body{self.modules}")
        names = (parameter_name("x", position) for position in range(len(shapes)))
        return df.Builder(module), list(map(module.add_parameter, names, shapes))
