"""Verification: its formulas, its tolerances, and its three ways to find a fault."""

import math

import numpy as np
import pytest

import dotfuse as df
from dotfuse.tools.verification.compare import compare
from dotfuse.tools.verification.tolerances import Tolerances
from tests.tools.support import LAYERS, Plant, Target, giving

SEARCHES = ("per_instruction", "reduce", "bisect")
PRECISIONS = ({}, *({flag: True} for flag in ("fp16", "bf16", "int8", "fp8", "int4_weights")))
STRICT = Tolerances(rms=1e-3, relative=1e-3, atol=1e-3, rtol=1e-3)
pytestmark = pytest.mark.filterwarnings("ignore:.*generated")


@pytest.fixture
def layers():
    return df.parse_text(LAYERS)


def floats(*values):
    return np.array(values, np.float32)


def test_the_formulas():
    compared = compare("y", floats(3, 0, 0, -2), floats(0, 4, 0, -2), STRICT)
    assert compared.rms == pytest.approx(5 / (math.sqrt(4) * 4))
    assert compared.relative_error == pytest.approx(5 / math.sqrt(20))
    assert compared.largest_difference == 4
    assert "worst is 0.0 for 4.0 at [1]" in compared.problems


def test_huge_values_do_not_overflow_the_formulas():
    assert compare("y", np.array([1e300]), np.array([2e300]), STRICT).relative_error == 0.5


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_special_value_passes_only_on_both_sides(special):
    both = compare("y", floats(special, 1), floats(special, 1), STRICT)
    assert both.passed
    assert both.warnings == ("1 of 2 values are NaN or infinite on both sides",)
    assert not compare("y", floats(special, 1), floats(special, 2), STRICT).passed
    for other in (1, np.inf if special != np.inf else -np.inf):
        assert not compare("y", floats(special, 1), floats(other, 1), STRICT).passed
        assert not compare("y", floats(other, 1), floats(special, 1), STRICT).passed


def test_zeros_and_empty_outputs_pass():
    zeros = compare("y", floats(0, 0), floats(0, 0), STRICT)
    assert zeros.passed and zeros.warnings == ("it is all zeros on both sides",)
    assert compare("y", floats(), floats(), STRICT).passed
    assert not compare("y", floats(0, 1e-9), floats(0, 0), STRICT).passed


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda build, y: [y, y], "it gives 2 output(s), and should give 1"),
        (lambda build, y: [build.convert(y, df.DType.F64)], "it is f64[4,8], and should be f32"),
        (lambda build, y: [build.reshape(y, [32])], "it is f32[32], and should be f32[4,8]"),
    ],
)
@pytest.mark.parametrize("mode", ["whole", "bisect"])
def test_the_count_types_and_lens_of_the_outputs_decide(layers, make, complaint, mode):
    result = df.verify(layers, giving(make), mode=mode)
    assert not result.passed
    assert complaint in str(result)


@pytest.mark.parametrize(
    ("text", "precision", "expected"),
    [
        (LAYERS, {}, (1e-3, 1e-3, 1e-3, 1e-3)),
        (LAYERS, {"fp16": True}, (8e-2, 2e-2, 4e-2, 4e-2)),
        (LAYERS, {"bf16": True}, (8e-2, 5e-2, 4e-2, 4e-2)),
        (LAYERS, {"int8": True}, (8e-2, 2e-1, 2e-1, 2e-1)),
        (
            """x = @param:x -> f32[4]
               y = pointwise(x), [inner]
               module inner
               x = @param:x -> f32[]
               narrow = convert[target_type=f16](x)
               wide = convert[target_type=f32](narrow)""",
            {},
            (8e-2, 2e-2, 4e-2, 4e-2),
        ),
    ],
)
def test_the_default_tolerances(text, precision, expected):
    result = df.verify(df.parse_text(text), "ref", precision=df.Precision(**precision))
    assert result.tolerances == Tolerances(*expected)
    assert result.passed


def test_each_flag_overrides_its_own_number(layers):
    assert df.verify(layers, "ref", rms_tol=0.5).tolerances == Tolerances(0.5, 1e-3, 1e-3, 1e-3)
    assert df.verify(layers, "ref", rel_tol=0.5).tolerances == Tolerances(1e-3, 0.5, 1e-3, 1e-3)
    assert df.verify(layers, "ref", atol=0).tolerances == Tolerances(1e-3, 1e-3, 0, 1e-3, True)


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_zeros_and_another_inputs_output_fail_at_every_precision(precision):
    program = df.parse_text("""
        x = @param:x -> f32[64,64]
        w = @literal{seed=1} -> f32[64,64]
        z = dot(x, w)
        y = sinh(z)
        @return(y)""")
    [other] = program.eval(df.generate_inputs(program, seed=1))
    for wrong in (np.zeros_like(other), other):
        target = giving(lambda build, y, wrong=wrong: [build.literal(wrong)])
        [output] = df.verify(program, target, precision=df.Precision(**precision)).outputs
        assert not output.passed
        assert output.rms < 8e-2  # So it is the relative error that finds them.


@pytest.mark.parametrize("precision", PRECISIONS[1:], ids=str)
def test_every_precision_applies_to_the_target_and_not_to_the_reference(precision):
    program = df.parse_text(
        "x = @param:x -> f32[8,128]\nw = @literal{seed=1} -> f32[128,32]\ny = dot(x, w)"
    )
    before = program.copy()
    result = df.verify(program, "ref", precision=df.Precision(**precision))
    assert result.passed
    assert result.outputs[0].relative_error > 1e-5
    assert program == before


def test_the_reference_can_use_double():
    program = df.parse_text("""
        x = @param:x -> f32[1]
        big = @literal{1e8} -> f32[1]
        sum = add(x, big)
        y = sub(sum, big)""")
    assert df.verify(program, "ref", {"x": [1]}).passed
    [output] = df.verify(program, "ref", {"x": [1]}, ref_use_double=True).outputs
    assert (output.shape, output.relative_error) == (df.Shape("f32", [1]), 1)


@pytest.mark.parametrize("mode", SEARCHES)
@pytest.mark.parametrize(
    "text", [LAYERS, "x = @param:x -> f32[3]\ny = neg(x)", "x = @param:x -> f32[]"]
)
def test_a_search_finds_nothing_where_nothing_is_wrong(text, mode):
    result = df.verify(df.parse_text(text), Target(), mode=mode)
    assert result.passed and result.fault is None


@pytest.mark.parametrize("mode", SEARCHES)
@pytest.mark.parametrize("node", ["first", "side", "up", "joined", "last"])
def test_a_search_names_the_node_and_gives_a_reproducer(layers, node, mode):
    target = Target((Plant(node),))
    result = df.verify(layers, target, mode=mode)
    fault = result.fault
    assert not result.passed
    assert fault.instruction in layers.get_main_module()
    assert fault.instruction.origin == (node,)
    assert f"Failure starts at: {fault.instruction}\n  node: {node}\n  mlir_op: " in str(result)
    alone = fault.reproducer.program
    assert [x.origin for x in alone.get_main_module() if x.inputs and x.origin] == [(node,)]
    assert not df.verify(alone, target, fault.reproducer.inputs).passed
    assert df.verify(alone, Target(), fault.reproducer.inputs).passed


@pytest.mark.parametrize("mode", SEARCHES)
def test_a_program_of_one_operator(mode):
    program = df.parse_text("x = @param:x -> f32[3]\ny = neg(x)")
    result = df.verify(program, Target((Plant("line 2"),)), mode=mode)
    assert result.fault.instruction.name == "neg"


def test_the_mlir_op_that_holds_the_node_is_named(layers):
    result = df.verify(layers, Target((Plant("active"),)), mode="bisect")
    fused = layers.copy()
    fused.compile(Target((Plant("active"),)))
    holders = [
        x.modules[0].name for x in fused.get_main_module() if x.modules and "active" in x.origin
    ]
    assert list(result.fault.mlir_ops) == holders != []


def test_without_a_search_the_wrong_outputs_node_is_named(layers):
    result = df.verify(layers, Target((Plant("up"),)))
    assert (result.fault.instruction.origin, result.fault.reproducer) == (("last",), None)
    assert "--bisect" in str(result)


def test_bisect_needs_few_compiles():
    lines = ["v0 = @param:x -> f32[8]", *(f"v{n} = neg(v{n - 1})" for n in range(1, 129))]
    target = Target((Plant("line 78"),), fuses=False)
    result = df.verify(df.parse_text("\n".join(lines)), target, mode="bisect")
    assert result.fault.instruction.origin == ("line 78",)
    assert target.compiles == 1 + 7 + 2  # The whole, the search, the reproducer, the mlir_op.


def test_reduce_checks_every_prefix_longest_first_and_outlives_exceptions(layers):
    class Crash:
        name = "crash"

        def apply(self, module):
            if any("active" in x.origin for x in module.results):
                raise RuntimeError("planted")

    result = df.verify(layers, Target((Crash(),), fuses=False), mode="reduce")
    ends = [check.label.rpartition("(")[2][:-1] for check in result.checks[1:]]
    assert ends == ["joined", "down", "back", "turned", "active", "up", "side", "first"]
    assert [check.passed for check in result.checks] == [True] * 3 + [False] * 3 + [True] * 3
    assert "RuntimeError('planted')" in str(result)
    assert not result.passed


def test_per_instruction_uses_real_values_and_keeps_literals_and_submodules():
    class Spy:
        name, seen = "spy", []

        def apply(self, module):
            self.seen += [[x.name for x in module][:-1]] if module.name == "main" else []

    program = df.parse_text("""
        i = @param:i -> i64[6]
        table = @literal{1, 4, 9} -> f32[3]
        rows = gather(table, i)
        matrix = reshape[dims={2,3}](rows)
        root = pointwise(matrix), [inner]
        module inner bypass
        x = @param:x -> f32[]
        y = sqrt(x)""")
    result = df.verify(program, Target((Spy(),), fuses=False), mode="per_instruction")
    assert result.passed
    assert not [
        output.warnings for check in result.checks for output in check.outputs if output.warnings
    ]
    assert Spy.seen[1:] == [["@literal", "@param", "gather"], ["@param", "pointwise"]]


class SpoilFusedRelu:
    """Drops a relu, but only from a group in which it follows a dot that nothing else reads."""

    name = "spoil_fused_relu"

    def apply(self, module):
        for group in (x.modules[0] for x in module if x.name == "mlir_op"):
            for x in group:
                if x.name == "relu" and x.inputs[0].name == "dot" and x.inputs[0].user_count == 1:
                    x.replace(df.make_op("abs"))


def test_a_fault_that_needs_fusion_is_said_to_vanish(layers):
    target = Target(late_faults=(SpoilFusedRelu(),))
    found = df.verify(layers, target, mode="bisect")
    assert found.fault.instruction.origin == ("active",)
    assert [x.name for x in found.fault.reproducer.program.get_main_module() if x.inputs] == [
        *("dot", "relu", "@return")
    ]
    assert "vanishes once their intermediates are exposed" in str(found)
    alone = df.verify(layers, target, mode="per_instruction")
    assert not alone.passed
    assert "vanishes once intermediates are exposed" in str(alone)


def test_a_mask_does_not_hide_a_fault():
    program = df.parse_text("""
        x = @param:x -> f32[4,4]
        scores = tanh(x) from "scores"
        mask = @literal{0, 0, 0, -3e38} -> f32[4]
        wide = multibroadcast[out_lens={4,4}](mask)
        masked = add(scores, wide)
        y = softmax(masked)""")
    result = df.verify(program, Target((Plant("scores"),)), mode="reduce")
    assert not any(check.passed for check in result.checks)
    half = df.Precision(fp16=True)
    assert df.verify(program, Target(), mode="reduce", precision=half, rel_tol=1e-3).passed


def test_the_first_overflow_of_f16_is_named():
    program = df.parse_text("""
        x = @param:x -> f32[2,2]
        w = @literal{100} -> f32[2,2]
        fine = dot(x, w) from "fine"
        large = dot(fine, w) from "guilty"
        later = dot(large, w) from "later" """)
    result = df.verify(
        program, "ref", {"x": np.full((2, 2), 5.0)}, precision=df.Precision(fp16=True)
    )
    assert not result.passed
    assert "f16 overflows first at dot -> f16[2,2] (from guilty): it reaches 2e+05" in str(result)


def test_a_device_that_runs_nothing_is_an_error_and_not_a_finding(layers):
    class Unplugged:
        name = "unplugged"

        def apply(self, module):
            raise df.DeviceError("no driver")

    with pytest.raises(df.DeviceError, match="no driver"):
        df.verify(layers, Target((Unplugged(),)), mode="reduce")


def test_a_compiled_target_passes(layers, target):
    result = df.verify(layers, target=target)
    assert result.passed
    assert result.outputs[0].relative_error < 1e-5


def test_bisect_finds_a_fault_in_compiled_code():
    program = df.parse_text("""
        x = @param:x -> f32[8]
        a = tanh(x) from "a"
        b = sin(a) from "b"
        c = exp(b) from "c" """)
    fault = df.verify(program, "cpu", mode="bisect", passes=[Plant("b")]).fault
    assert fault.instruction.origin == ("b",)
    assert fault.mlir_ops and all(name.startswith("mlir_") for name in fault.mlir_ops)
