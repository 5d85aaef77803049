"""A builder for small networks."""

import numpy as np

from dotfuse import Builder, Program, Shape


class Network(Builder):
    def __init__(self, dtype="f32"):
        self.program, self.dtype = Program(), dtype
        self._random = np.random.default_rng(0)
        super().__init__(self.program.get_main_module())

    def input(self, *lens, dtype=None):
        name = f"x{len(self.module.get_parameter_shapes())}"
        return self.module.add_parameter(name, Shape(dtype or self.dtype, lens))

    def weights(self, *lens, scale=1.0, mean=0.0):
        values = self._random.normal(mean, scale, lens)
        return self.literal(values.astype(Shape(self.dtype).dtype.numpy))

    def finish(self, *results):
        self.module.add_return(results)
        return self.program

    def linear(self, x, width, bias=True):
        *batch, depth = x.shape.lens
        weights = self.weights(depth, width, scale=depth**-0.5)
        y = self("dot", x, self.broadcast(weights, (*batch[:-1], depth, width)))
        return self.elementwise("add", y, self.weights(width, scale=0.1)) if bias else y

    def convolve(self, x, filters, size=1, stride=1):
        channels = x.shape.lens[1]
        weights = self.weights(filters, channels, size, size, scale=channels**-0.5 / size)
        return self("convolution", x, weights, padding=[size // 2] * 2, stride=[stride] * 2)

    def batch_norm(self, x):
        statistics = (self.weights(x.shape.lens[1], scale=0.1, mean=m) for m in (0, 1, 1, 0))
        return self("batch_norm_inference", x, *statistics)

    def norm(self, x):
        width = x.shape.lens[-1]
        scaled = self.elementwise(
            "mul", self("layernorm", x), self.weights(width, scale=0.1, mean=1)
        )
        return self.elementwise("add", scaled, self.weights(width, scale=0.1))

    def heads(self, x, count):
        return self.transpose(
            self.reshape(x, (*x.shape.lens[:2], count, x.shape.lens[2] // count)), [0, 2, 1, 3]
        )


def transformer(layers=1, dtype="f32", width=32, batch=2, length=6):
    """An encoder spelled as exporters spell it. Its inputs are x0 (tokens) and x1 (a mask)."""
    net = Network(dtype)
    tokens, mask = net.input(batch, length, dtype="i64"), net.input(batch, length, dtype="bool")
    x = net.norm(net("gather", net.weights(20, width), tokens))
    for _ in range(layers):
        q, k, v = (net.heads(net.linear(x, width, bias), 2) for bias in (True, False, True))
        scores = net.elementwise("div", net("dot", q, net.transpose(k, [0, 1, 3, 2])), 4)
        hidden = net.elementwise(
            "sub", 1, net.convert(net.reshape(mask, (batch, 1, 1, length)), x.shape.dtype)
        )
        bias = net.elementwise("mul", hidden, x.shape.dtype.limits[0])
        attended = net("dot", net("softmax", net.elementwise("add", scores, bias), axis=-1), v)
        merged = net.reshape(net.transpose(attended, [0, 2, 1, 3]), x.shape.lens)
        x = net.norm(net("add", net.linear(merged, width), x))
        x = net.norm(net("add", net.linear(net("gelu", net.linear(x, 2 * width)), width), x))
    return net.finish(x)


MASK = {"x1": np.arange(6) < np.array([[4], [6]])}


def residual_network(batch=2, height=20, width=20):
    net = Network()
    x = net(
        "relu", net.batch_norm(net.convolve(net.input(batch, 3, height, width), 16, 7, stride=2))
    )
    x = net("pooling", x, mode="max", lengths=[3, 3], stride=[2, 2], padding=[1, 1])
    for first in (True, False):
        y = net("relu", net.batch_norm(net.convolve(x, 16, 3)))
        y = net.batch_norm(net.convolve(y, 32))
        x = net("relu", net("add", y, net.batch_norm(net.convolve(x, 32)) if first else x))
    pooled = net("pooling", x, mode="average", lengths=x.shape.lens[2:])
    return net.finish(net.linear(net("flatten", pooled), 10))
