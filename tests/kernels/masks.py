"""Attention as exporters spell it, with NaN, infinities and huge numbers where masks matter."""

import numpy as np

from dotfuse import DType

LOWEST = DType.F32.limits[0]


class Masked:
    """Two heads. The last three keys are hidden and hold garbage, and the first row sees none."""

    def __init__(self, cases, dtype, rows, keys=21, depth=16):
        self.cases, self.build, self.do = cases, cases.build, cases.build.elementwise
        self.dtype = DType.of(dtype)
        random = np.random.default_rng(rows)
        self.q, self.k, self.v = (random.normal(size=(2, n, depth)) for n in (rows, keys, keys))
        self.k[:, -3:, 0] = np.nan, np.inf, self.dtype.limits[1] / 8
        self.keep = random.random((rows, keys)) < 0.7
        self.keep[0] = self.keep[:, -3:] = False
        self.added = random.normal(size=(2, 1, keys))

    def given(self, array):
        return self.cases.given(array.astype(self.dtype.numpy))

    def hide(self, scores, fill):
        return self.do("where", self.cases.given(self.keep), scores, fill)

    def bias(self, scores):
        return self.do("add", scores, self.build.widen(self.given(self.added)))

    def attend(self, name, steps, *, guarded=False, first=None):
        build, q = self.build, self.given(self.q)
        q = q if first is None else self.do("mul", q, first)
        products = build("dot", q, build.transpose(self.given(self.k), [0, 2, 1]))
        weights = build("softmax", steps(self.do("mul", build.widen(products), 0.25)), axis=-1)
        if guarded:
            weights = self.do("where", build("isnan", weights), 0, weights)
        self.cases.add(name, build("dot", build.convert(weights, self.dtype), self.given(self.v)))


def hidden_garbage(m):
    m.attend("hidden garbage", lambda s: m.hide(s, -np.inf))


def shown_nan(m):
    m.keep[-1, -3] = True
    m.attend("a NaN that is shown", lambda s: m.bias(m.hide(s, LOWEST)))


def guarded(m):
    """The last row shows a NaN in the first head, whose values hold one too."""
    m.keep[-1, -3], m.k[1, -3, 0], m.v[0, 2, 5] = True, 1, np.nan
    m.attend("a guard against NaN", lambda s: m.hide(m.bias(s), -np.inf), guarded=True)


def floored(m):
    m.k[:, -3:, 0], m.added[0], m.added[1, :, 4:] = 1, -np.inf, -np.inf
    m.attend("a floor", lambda s: m.do("max", m.bias(s), LOWEST))


def finite_fill(m):
    """In the last row, what is shown scores far below the fill."""
    m.k[:, :-3, 1], m.q[:, :, 1], m.q[:, -1, 1] = 200, 0, -300
    m.attend("a finite fill", lambda s: m.hide(s, -1e4))


def huge_products(m):
    """They are in range only because the queries are scaled first."""
    root = m.dtype.limits[1] ** 0.5
    m.k[:, -3:, 0], m.q[:, :, 0], m.k[:, 3, 0] = 0, 2 * root, root
    m.attend("huge products", lambda s: s, first=0.25)


MASKS = (hidden_garbage, shown_nan, guarded, floored, finite_fill, huge_products)
