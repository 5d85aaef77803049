"""Seeded random programs, dense in the patterns that passes look for."""

import random

import numpy as np

from dotfuse import Builder, DType, Program, Shape


class RandomGraph:
    """Each step reads recent f32 values, and keeps them moderate so that errors stay small."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.program = Program()
        self.build = Builder(self.program.get_main_module())
        self.values = [self.parameter(self.lens(self.random.randint(1, 4)))]

    def lens(self, rank):
        return [self.random.choice([1, 2, 2, 3, 4, 6]) for _ in range(rank)]

    def parameter(self, lens):
        name = f"p{len(self.program.get_parameter_shapes())}"
        return self.build.module.add_parameter(name, Shape("f32", lens))

    def constant(self, lens):
        return self.build.literal(self.numbers.uniform(-1, 1, lens).astype(np.float32))

    def pick(self):
        return self.values[-1 - min(int(self.random.expovariate(0.6)), len(self.values) - 1)]

    def like(self, lens):
        """An earlier value, a parameter or a constant, viewed with these lengths."""
        lens = tuple(lens)
        fitting = [x for x in self.values if x.shape.elements == np.prod(lens)]
        if fitting and self.random.random() < 0.6:
            exact = [x for x in fitting if x.shape.lens == lens]
            return self.build.reshape(self.random.choice(exact or fitting), lens)
        small = [n if self.random.random() < 0.6 else 1 for n in lens]
        make = self.random.choice([self.parameter, self.constant])
        return self.build.broadcast(make(small[self.random.choice([0, 0, 1, 9]) :]), lens)

    def axis(self, x):
        return self.random.randrange(-x.shape.rank, x.shape.rank)

    def unary(self, x):
        return self.build(self.random.choice(["relu", "tanh", "neg", "gelu", "sigmoid"]), x)

    def binary(self, x):
        inputs = self.random.sample([x, self.like(x.shape.lens)], 2)
        return self.build(self.random.choice(["add", "add", "mul", "sub", "max"]), *inputs)

    def convert(self, x):
        steps = self.build.convert(self.like(x.shape.lens), DType.F64)
        return self.build("add", x, self.build.convert(self.build("abs", steps), DType.F32))

    def transpose(self, x):
        return self.build.transpose(x, self.random.sample(range(x.shape.rank), x.shape.rank))

    def reshape(self, x):
        lens = list(x.shape.lens)
        for _ in range(self.random.randint(1, 2)):
            at = self.random.randrange(len(lens))
            if len(lens) > 1 and self.random.random() < len(lens) / 6:
                at = min(at, len(lens) - 2)
                lens[at : at + 2] = [lens[at] * lens[at + 1]]
            else:
                factor = self.random.choice([n for n in (1, 2, 3) if lens[at] % n == 0])
                lens[at : at + 1] = self.random.sample([factor, lens[at] // factor], 2)
        return self.build.reshape(x, lens)

    def broadcast(self, x):
        lens = [self.random.choice([1, 3]) if n == 1 else n for n in x.shape.lens]
        return self.build.broadcast(x, self.lens(x.shape.rank < 4) + lens)

    def slice(self, x):
        axis = self.axis(x)
        start, step = self.random.randrange(x.shape.lens[axis]), self.random.choice([1, 1, 2, -1])
        return self.build("slice", x, axes=[axis], starts=[start], ends=[99 * step], steps=[step])

    def pad(self, x):
        pads = [self.random.choice([0, 0, 0, 1]) for _ in range(2 * x.shape.rank)]
        return self.build("pad", x, pads=pads, value=self.random.choice([0, 0, 0.5]))

    def concat(self, x):
        return self.build("concat", x, self.like(x.shape.lens), axis=self.axis(x))

    def gather(self, x):
        axis = self.axis(x)
        length = x.shape.lens[axis]
        indices = self.numbers.integers(-length, length, self.lens(self.random.randint(1, 2)))
        return self.build("gather", x, self.build.literal(indices), axis=axis)

    def reduce(self, x):
        name = self.random.choice(["reduce_mean", "reduce_max", "reduce_sum"])
        reduced = self.build(name, x, axes=[self.axis(x)])
        return reduced if self.random.random() < 0.5 else self.build.elementwise("sub", x, reduced)

    def norm(self, x):
        if self.random.random() < 0.5:
            return self.build("softmax", x, axis=self.axis(x))
        return self.build("layernorm", x, axes=[self.axis(x)], epsilon=0.1)

    def scan(self, x):
        return self.build("prefix_scan_sum", x, axis=self.axis(x))

    def dot(self, x):
        x = x if x.shape.rank > 1 else self.build.reshape(x, (1, -1))
        *batch, _, depth = x.shape.lens
        return self.build("dot", x, self.like([*batch, depth, *self.lens(1)]))

    def attention(self, x):
        x = x if x.shape.rank > 1 else self.build.reshape(x, (1, -1))
        *batch, _, depth = x.shape.lens
        (keys,) = self.lens(1)
        scores = self.build("dot", x, self.like([*batch, depth, keys]))
        for _ in range(self.random.randint(0, 2)):
            other = self.random.choice([0.25, self.like(scores.shape.lens)])
            scores = self.build.elementwise(self.random.choice(["mul", "add"]), scores, other)
        self.values.append(scores)
        weights = self.build("softmax", scores, axis=-1)
        return self.build("dot", weights, self.like([*batch, keys, *self.lens(1)]))

    def window(self, x):
        x = x if x.shape.rank in (3, 4) else self.build.reshape(x, (1, x.shape.lens[0], -1))
        taps = [self.random.randint(1, min(3, n + 1)) for n in x.shape.lens[2:]]
        padding = [min(1, n - 1) for n in taps]
        stride = [self.random.randint(1, 3) for _ in taps]
        if self.random.random() < 0.3:
            mode = self.random.choice(["max", "average"])
            return self.build("pooling", x, mode=mode, lengths=taps, padding=padding, stride=stride)
        make = self.random.choice([self.constant, self.constant, self.like])
        weights = make([*self.lens(1), x.shape.lens[1], *taps])
        return self.build("convolution", x, weights, padding=padding, stride=stride)


STEPS = [
    *(["unary", "binary", "binary", "transpose", "reshape", "dot", "window"] * 2),
    *("convert", "broadcast", "slice", "pad", "concat", "gather", "reduce", "norm", "scan"),
    "attention",
]


def random_program(seed):
    graph = RandomGraph(seed)
    for _ in range(graph.random.randint(2, 24)):
        value = getattr(graph, graph.random.choice(STEPS))(graph.pick())
        if value.shape.elements <= 1000 and value.shape.rank <= 6:
            graph.values.append(value)
    others = graph.random.choices(graph.values, k=graph.random.randint(0, 3))
    graph.build.module.add_return([graph.values[-1], *others])
    return graph.program
