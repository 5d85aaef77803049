"""Helpers for tests that compile programs and compare them with the reference."""

import os

import numpy as np
import pytest

from dotfuse import Builder, DeviceError, DType, Program, Shape
from dotfuse.dialects.generate import generate_inputs
from dotfuse.dialects.program import parse_text
from dotfuse.dialects.seeded import generate_argument

TARGETS = ("cpu", "vulkan", "cuda", "rocm")
_TOLERANCES = {DType.F64: 1e-12, DType.F32: 1e-5, DType.F16: 2e-3, DType.BF16: 1.6e-2}


def require(target):
    """Skips the test if the target has no device, or fails it if DOTFUSE_REQUIRE lists it."""
    from dotfuse.runtime import devices

    try:
        return devices.best(target)
    except DeviceError as error:
        lacks(target, str(error))


def lacks(name, reason):
    """Skips the test for want of something, or fails it if DOTFUSE_REQUIRE lists that."""
    if name in os.environ.get("DOTFUSE_REQUIRE", "").replace(",", " ").split():
        pytest.fail(f"DOTFUSE_REQUIRE lists {name}, but: {reason}")
    pytest.skip(reason)


def slow(*values):
    """A parameter set that only `-m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_on(*names, fixture="target", among=TARGETS):
    """Marks a test as slow on these targets, where it adds least for its time."""
    chosen = [slow(name) if name in names else name for name in among]
    return pytest.mark.parametrize(fixture, chosen, indirect=True, scope="session")


def relative_error(got, want):
    """The L2 norm of the difference over that of the expected values."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    return float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1))


def assert_close(got, want, tolerance=None, name="result"):
    """Integers, bools, fp8, NaN and infinities must be equal. Other floats may differ by
    `tolerance` times the largest finite value, by default a few roundings of their type."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), name
    dtype = DType.of(want.dtype)
    if dtype not in _TOLERANCES and not (dtype.is_float and tolerance):
        wide = np.float32 if dtype.is_float else want.dtype
        np.testing.assert_array_equal(got.astype(wide), want.astype(wide), err_msg=name)
        return
    got, want = got.astype(np.float64), want.astype(np.float64)
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    allowed = (_TOLERANCES[dtype] if tolerance is None else tolerance) * largest
    np.testing.assert_allclose(got, want, rtol=0, atol=allowed, err_msg=name)


def assert_matches_reference(program, target, inputs=None, *, tolerance=None, **options):
    """Compiles a program, or its text, and compares each output. Gives the executable.

    Inputs that are not given are generated. `options` go to `compile`.
    """
    from dotfuse.pipelines.compiler import compile

    program = parse_text(program) if isinstance(program, str) else program
    inputs = generate_inputs(program, inputs)
    executable = compile(program, target, **options)
    results = zip(executable.run(inputs), program.eval(inputs), strict=True)
    faults = []
    for name, (got, want) in zip(program.get_output_names(), results, strict=True):
        try:
            assert_close(got, want, tolerance, name)
        except AssertionError as fault:
            faults.append(str(fault))
    assert not faults, "\n".join(faults)
    return executable


class Cases:
    """Many small cases as the named outputs of one program, since each compile has a fixed cost."""

    def __init__(self):
        self._program = Program()
        self.build = Builder(self._program.get_main_module())
        self.inputs = {}
        self._outputs = {}

    def given(self, array):
        """A parameter that gets this value."""
        name = f"x{len(self.inputs)}"
        self.inputs[name] = np.asarray(array)
        return self.build.module.add_parameter(name, Shape.of(self.inputs[name]))

    def random(self, dtype, *lens):
        return self.given(generate_argument(Shape(dtype, lens), seed=len(self.inputs)))

    def add(self, name, value):
        parts = self.build.unpack(value) if value.shape.is_tuple else [value]
        for part in parts:
            self._outputs[f"{len(self._outputs)}: {name}"] = part

    @property
    def program(self):
        self.build.module.add_return(list(self._outputs.values()), list(self._outputs))
        return self._program

    def check(self, target, **options):
        return assert_matches_reference(self.program, target, self.inputs, **options)
