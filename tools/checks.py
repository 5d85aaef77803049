"""Trying a device: a kernel of each kind against the reference, with its time."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.generate import generate_inputs
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.program import Program, parse_text
from dotfuse.pipelines.compiler import compile
from dotfuse.pipelines.quantization import quantize_int4_weights
from dotfuse.runtime import timing

_ALLOWED = {DType.F64: 1e-12, DType.F32: 1e-4, DType.F16: 4e-3, DType.BF16: 1.6e-2}
"""The largest error, over the largest value. Any other type must be exact."""
_TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class Check:
    make: Callable[[], Program]
    is_exact: bool = False
    portable: bool = False


@dataclass(frozen=True)
class Outcome:
    check: str
    result: str
    """`right`, `wrong`, `refused` by dotfuse for this device, or `failed` in another way."""
    error: float | None = None
    """The largest error over the largest value. None if a NaN or an infinity is out of place."""
    seconds: float | None = None
    """For one call, when calls are queued without waiting."""
    message: str = ""

    @property
    def is_fault(self) -> bool:
        return self.result in ("wrong", "failed")


def _program(body: str, **inputs: str) -> Program:
    """An input whose name starts with `w` is a constant."""
    sources = {name: "@literal{seed=1}" if name[0] == "w" else f"@param:{name}" for name in inputs}
    lines = [f"{name} = {sources[name]} -> {shape}" for name, shape in inputs.items()]
    return parse_text("\n".join([*lines, *body.split("; ")]))


def _on(x: str, body: str, **others: str) -> Check:
    return Check(partial(_program, body, x=x, **others))


def _exactly(x: str, body: str) -> Check:
    return Check(partial(_program, body, x=x), is_exact=True)


def _dot(dtype: str, m: int | str, n: int, k: int, *, portable: bool = False) -> Check:
    body = f"y = {'quant_dot' if dtype == 'i8' else 'dot'}(x, w); z = relu(y)"
    x, w = f"{dtype}[{m},{k}]", f"{dtype}[{k},{n}]"
    return Check(partial(_program, body, x=x, w=w), portable=portable)


def _four_bits(rows: int) -> Program:
    program = _dot("f16", rows, 1024, 1024).make()
    quantize_int4_weights(program)
    return program


def _attention(dtype: str, queries: int, keys: int) -> Check:
    q, k = f"{dtype}[8,{queries},64]", f"{dtype}[8,{keys},64]"
    return _on(q, "y = attention[scale=0.125](x, k, v)", k=k, v=k)


_CONVOLVE = "y = convolution[padding={1,1}%s](x, w)"
CHECKS = {
    **{f"dot {x}": _dot(x, 512, 1024, 1024) for x in ("f32", "f16", "bf16", "i8")},
    **{f"dot {x}, odd": _dot(x, 197, 50, 27) for x in ("f32", "f16", "i8")},
    "dot f16, one row": _dot("f16", 1, 2048, 2048),
    "dot f16, open rows": _dot("f16", "n", 512, 512),
    "dot f32, portable": _dot("f32", 128, 256, 256, portable=True),
    "dot int4": Check(partial(_four_bits, 128)),
    "dot int4, one row": Check(partial(_four_bits, 1)),
    "convolution f32": _on("f32[1,64,56,56]", _CONVOLVE % "", w="f32[64,64,3,3]"),
    "convolution f16": _on("f16[1,64,56,56]", _CONVOLVE % "", w="f16[64,64,3,3]"),
    "convolution f16, depthwise": _on(
        "f16[1,96,56,56]", _CONVOLVE % ", group=96", w="f16[96,1,3,3]"
    ),
    "attention f32": _attention("f32", 197, 197),
    "attention f16": _attention("f16", 512, 512),
    "attention f16, one row": _attention("f16", 1, 2048),
    "softmax": _on("f32[512,1000]", "y = softmax[axis=1](x)"),
    "sum of columns": _on("f32[4096,100]", "y = reduce_sum[axes={0}](x)"),
    "functions": _on("f32[262144]", "a = erf(x); b = sin(a); c = exp(b); y = tanh(c)"),
    "functions f64": _on("f64[65536]", "a = exp(x); y = sqrt(a)"),
    "NaN and infinity": _on(
        "f32[4096]", "z = sub(x, x); i = div(x, z); n = log(x); y = max(n, x); @return(i, y)"
    ),
    "rounding to f16": _exactly("f32[65536]", "y = convert[target_type=f16](x)"),
    "transpose": _exactly("f16[1000,1000]", "y = transpose[permutation={1,0}](x)"),
    "scan": _on("f32[8,50000]", "y = prefix_scan_sum[axis=1](x)"),
    "topk": _exactly("f32[4,50000]", "t = topk[k=50, axis=1](x); y = get_tuple_elem[index=0](t)"),
}


def run_check(name: str, device: Device) -> Outcome:
    """Whatever goes wrong is an outcome, so that the other checks still run."""
    check = CHECKS[name]
    program = check.make()
    inputs = generate_inputs(program)
    expected = program.eval(inputs)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            executable = compile(program, device=device, portable=check.portable, cache=False)
        errors = list(map(_error, executable.run(inputs), expected))
        seconds = timing.throughput(executable, inputs, _TIMING_SECONDS).median
    except Exception as error:
        result = "refused" if isinstance(error, UnsupportedError) else "failed"
        return Outcome(name, result, message=f"{type(error).__name__}: {error}")
    allowed = (0 if check.is_exact else _ALLOWED.get(DType.of(x.dtype), 0) for x in expected)
    result = "right" if all(x <= most for x, most in zip(errors, allowed, strict=True)) else "wrong"
    message = "; ".join(str(warning.message) for warning in caught)
    return Outcome(name, result, max(errors) if max(errors) < np.inf else None, seconds, message)


def _error(got: Array, want: Array) -> float:
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    largest = np.abs(want[finite]).max(initial=0) or 1
    error = float(np.abs(got[finite] - want[finite]).max(initial=0) / largest)
    return np.inf if np.isnan(error) else error
