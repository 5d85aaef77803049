"""Functions keep their digits near 0, near their poles and where a step on the way overflows."""

import math

import ml_dtypes
import numpy as np
import pytest

from dotfuse import DType
from tests.onnx.conformance import Case, assert_all_pass
from tests.onnx.support import single_node
from tests.onnx.test_functions import sigmoid
from tests.support import slow


def softplus(x):
    return np.logaddexp(0, x)


def elu(x, alpha=1.0):
    return np.where(x < 0, alpha * np.expm1(x), x)


INVERTIBLE = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
IN_NUMPY = (*INVERTIBLE, "exp", "expm1", "log", "log1p", "sqrt", "reciprocal")
TRUTHS = {
    **{name.capitalize(): getattr(np, name) for name in IN_NUMPY},
    **{f"A{name}": getattr(np, f"arc{name}") for name in INVERTIBLE},
    "Erf": np.vectorize(math.erf),
    "Sigmoid": sigmoid,
    "Elu": elu,
    "Celu": elu,
    "Selu": lambda x: 1.05070102 * elu(x, 1.67326319),
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Swish": lambda x: x * sigmoid(x),
    "Gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
}
TOLERANCE = {DType.F16: 1e-3, DType.BF16: 8e-3, DType.F32: 1e-5, DType.F64: 1e-13}


def far_ends(dtype):
    info = ml_dtypes.finfo(dtype.numpy)
    low, high, step = (float(x) for x in (info.smallest_normal, info.max, info.eps))
    sizes = [*np.geomspace(8 * low, high / 2, 120), *np.geomspace(1e-4, 100, 200), high, 0]
    sizes += [1 + n * step for n in (-64, -3, -0.5, 0, 1, 3, 64)]
    sizes += [math.log(high) + n for n in (-1, -0.01, 0.01, 0.6, 1)]
    sizes += [math.pi * n / 2 for n in (1, 2, 3, 4, 29, 226)]
    sizes += [16367173 * 2.0**72] * (dtype.size >= 4)  # Of all f32, the nearest to such a multiple.
    return np.array([*sizes, *np.negative(sizes)]).astype(dtype.numpy)


def case_of(op, dtype):
    x = far_ends(dtype)
    with np.errstate(all="ignore"):
        truth = TRUTHS[op](x.astype(np.float64)).astype(dtype.numpy)
    # A GPU flushes what is below the smallest normal number, also before it is multiplied by x.
    flushed = {DType.F16: 6e-8, DType.F64: 1e-304}.get(dtype, 2e-36)
    # Gelu is defined by 1 + erf, so far below 0 its error is that of a number near 1.
    atol = (2e-15 if dtype is DType.F64 else 5e-7) if op == "Gelu" else flushed
    return Case(f"{op} in {dtype}", *single_node(op, x), [truth], TOLERANCE[dtype], atol)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_on_the_reference(dtype):
    assert_all_pass([case_of(op, dtype) for op in TRUTHS], "ref")


@pytest.mark.parametrize("dtype", [x if x is DType.F32 else slow(x) for x in TOLERANCE], ids=str)
def test_compiled(dtype, target):
    assert_all_pass([case_of(op, dtype) for op in TRUTHS], target)
