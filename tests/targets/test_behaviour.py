"""Every target agrees with the reference, by either route, and holds data as it was given."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.seeded import generate_argument
from tests.support import Cases, assert_close


def required_cases():
    cases = Cases()
    build = cases.build

    def literal(*lens):
        return build.literal(generate_argument(df.Shape("f32", lens), seed=len(build.module)))

    def strided(lens, strides):
        shape, name = df.Shape("f32", lens, strides), f"x{len(cases.inputs)}"
        cases.inputs[name] = generate_argument(shape, seed=len(cases.inputs))
        return build.module.add_parameter(name, shape)

    def f32(*lens):
        return cases.random("f32", *lens)

    cases.add("add", build("add", f32(3), f32(3)))
    spread = build("broadcast", f32(2, 2), axis=0, out_lens=[2, 2, 3])
    cases.add("broadcast", build("add", f32(2, 2, 3), spread))
    for make in (f32, literal):
        image, weights = make(4, 3, 3, 3), make(4, 3, 3, 3)
        cases.add("convolution", build("relu", build("convolution", image, weights)))
    features = build("convolution", f32(4, 3, 32, 32), f32(4, 3, 3, 3))
    cases.add("pooling", build("relu", build("pooling", features, mode="max", lengths=[2, 2])))
    for a in (f32(4, 5), build.transpose(f32(5, 4), [1, 0])):
        for b in (f32(5, 3), build.transpose(f32(3, 5), [1, 0])):
            cases.add("dot", build("dot", a, b))
    cases.add("padded rows", build("dot", strided([4, 5], [10, 1]), strided([5, 3], [20, 1])))
    cases.add("contiguous", build("contiguous", strided([4, 4, 4, 3], [48, 4, 1, 16])))
    cases.add("transpose", build("contiguous", build.transpose(f32(4, 3, 4, 4), [0, 2, 3, 1])))
    statistics = f32(3), build("exp", f32(3)), f32(3), f32(3)
    cases.add("batch norm", build("batch_norm_inference", f32(4, 3, 3, 3), *statistics))
    for make in (cases.given, build.literal):
        x, *statistics = (
            make(np.full(lens, value, np.float32))
            for lens, value in (((4, 3, 3, 3), 8), (3, 2), (3, 4), (3, 2), (3, 1))
        )
        cases.add("seven", build("batch_norm_inference", x, *statistics))
    cases.add("dot, add", build("add", build("dot", f32(1, 3, 3), f32(1, 3, 3)), f32(1, 3, 3)))
    for name in ("abs", "tanh"):
        sums = build("quant_dot", cases.random("i8", 5, 4), cases.random("i8", 4, 3))
        cases.add(f"quant_dot, {name}", build(name, sums))
    return cases


@pytest.mark.parametrize("portable", [False, True], ids=["scheduled", "portable"])
@pytest.mark.ci
def test_agrees_with_the_reference(target, portable):
    cases = required_cases()
    executable = cases.check(target, portable=portable)
    results = zip(executable.get_output_names(), executable.run(cases.inputs), strict=True)
    sevens = [result for name, result in results if "seven" in name]
    np.testing.assert_allclose(sevens, np.full((2, 4, 3, 3, 3), 7), rtol=1e-5)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_compiles_for_an_absent_device(arch):
    program = required_cases().program
    executable = df.compile(program, arch=arch)
    assert executable.signature.devices[0].arch == arch
    assert executable.get_output_shapes() == program.get_output_shapes()


def test_every_type_survives_a_round_trip(target):
    for chosen in (df.get_target(target), df.get_target("ref")):
        for dtype in set(df.DType) - {df.DType.TUPLE}:
            shape = df.Shape(dtype, (2, 3, 4, 5))
            array = generate_argument(shape)
            back = chosen.copy_from(chosen.copy_to(array))
            assert (back.dtype, back.tobytes()) == (array.dtype, array.tobytes())
            assert df.Shape.of(chosen.copy_from(chosen.allocate(shape))) == shape


def test_a_program_compiled_in_place_evaluates_on_the_device(target):
    text = """
        b = @param:b -> f32[2,3]
        unused = @param:unused -> i32[]
        a = @param:a -> f32[2,3]
        difference = sub(a, b)
        @return[names={difference,echo}](difference, b)"""
    program, original = df.parse_text(text), df.parse_text(text)
    program.compile(df.get_target(target))
    operators = {found.name for found in program.get_main_module()}
    assert operators == {"@param", "run_executable", "get_tuple_elem", "@return"}
    assert program.get_output_names() == ["difference", "echo"]
    inputs = df.generate_inputs(original)
    for got, want in zip(program.copy().eval(inputs), original.eval(inputs), strict=True):
        assert_close(got, want)
