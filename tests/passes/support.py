"""Running passes on programs written as text."""

from collections import Counter

import numpy as np

from dotfuse.dialects.device import Device
from dotfuse.dialects.generate import generate_inputs
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.program import parse_text
from dotfuse.pipelines.passes import PASSES
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
from tests.passes.contract import assert_fused

GPU = Device("vulkan", "a GPU", "", frozenset(DType), 8)


def as_program(source):
    return parse_text(source) if isinstance(source, str) else source.copy()


def assert_same_values(got, want, inputs=None, tolerance=1e-4):
    inputs = generate_inputs(want, inputs)
    assert got.get_parameter_shapes() == want.get_parameter_shapes()
    assert got.get_output_shapes() == want.get_output_shapes()
    for a, b in zip(got.eval(inputs), want.eval(inputs), strict=True):
        a, b = a.astype(np.float64), b.astype(np.float64)
        largest = np.abs(b[np.isfinite(b)]).max(initial=1e-2)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest)


def after(passes, source, **comparison):
    """The program after the passes, given as objects or names, once its values are checked."""
    program = as_program(source)
    program.apply([PASSES[found]() if isinstance(found, str) else found for found in passes])
    assert_same_values(program, as_program(source), **comparison)
    return program


def assert_rewrites(passes, before, expected):
    got, want = after(passes, before).sort(), parse_text(expected).sort()
    assert got == want, f"{got}\nis not\n{want}"


def assert_unchanged(passes, source):
    assert_rewrites(passes, source, source)


def optimized(source, device=None, **comparison):
    return after(optimization_passes(device), source, **comparison)


def fused(source, device=None, **comparison):
    program = after([*optimization_passes(device), *fusion_passes(device)], source, **comparison)
    assert_fused(program)
    return program


def mlir_ops(program):
    return [found for found in program.get_main_module() if found.name == "mlir_op"]


def roots(program):
    return [found.op.op.name for found in mlir_ops(program)]


def operators(module):
    """How often each operator occurs in a module, or in the main one of a program."""
    main = module.get_main_module() if hasattr(module, "get_main_module") else module
    return Counter(found.name for found in main)


def stored_types(program):
    """The types of the tensors that pass from one mlir_op to another."""
    main = program.get_main_module()
    values = (x for x in main if x.name in ("mlir_op", "get_tuple_elem", "reshape"))
    return {x.shape.dtype for x in values if any(user.name == "mlir_op" for user in x.users)}
