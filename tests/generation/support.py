"""Small decoders, and the tokens that they should give."""

import functools

import numpy as np
import onnx

import dotfuse as df
from tests.state.support import decoder, stateful, step_inputs


@functools.cache
def compiled(target):
    return df.compile(stateful(decoder(layers=1)), target)


def greedy(program, prompt, count):
    """By a whole pass over all tokens for each new one."""
    tokens = list(prompt)
    shapes = program.get_parameter_shapes()
    past = {
        name: np.zeros((1, shape.lens[1], 0, shape.lens[3]), np.float32)
        for name, shape in shapes.items()
        if name.startswith("past")
    }
    for _ in range(count):
        logits = program.eval(step_inputs([tokens], 0) | past)[0]
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def counter():
    """Its likeliest token is the sum of the position, the slot and `shift`. It has 8 positions."""
    batch, new = df.Dim(1, 4, name="batch"), df.Dim(1, 64, name="new")
    program = df.Program()
    main = program.get_main_module()
    build, lens = df.Builder(main), [batch, new]
    ids = main.add_parameter("input_ids", df.Shape("i32", lens))
    positions = main.add_parameter("position_ids", df.Shape("i64", lens))
    slots = main.add_parameter("cache_position", df.Shape("i32", [new]))
    shift = main.add_parameter("shift", df.Shape("f32", [1]))
    past = main.add_parameter("past", df.Shape("i32", [batch, df.Dim(name="held")]))
    looked_up = build("gather", build.literal(np.arange(8, dtype=np.float32)), positions)
    terms = build.elementwise("add", looked_up, build.convert(slots, df.DType.F32))
    best = build.reshape(build.elementwise("add", terms, shift), [*lens, 1])
    distances = build.elementwise("sub", build.literal(np.arange(24, dtype=np.float32)), best)
    logits = build("neg", build("abs", distances))
    main.add_return([logits, build("concat", past, ids, axis=1)], ["logits", "present"])
    return program


def summing_static_cache():
    """Its next token is the sum of all that its mask shows, modulo 11. It has 8 slots."""
    model = onnx.parser.parse_model("""<ir_version: 11, opset_import: ["": 24]>
    g (int64[1, new] input_ids, float[1, 8] attention_mask, int64[1] write_indices,
        float[1, 8, 1] past) => (float[1, 11] logits, float[1, 8, 1] present) {
        last = Constant<value_ints = [2]>()
        numbers = Cast<to = 1>(input_ids)
        rows = Unsqueeze(numbers, last)
        present = TensorScatter(past, rows, write_indices)
        held = Squeeze(present, last)
        shown = Mul(held, attention_mask)
        total = ReduceSum(shown)
        eleven = Constant<value_float = 11.0>()
        best = Mod<fmod = 1>(total, eleven)
        all = Constant<value_floats = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10.]>()
        distance = Sub(all, best)
        size = Abs(distance)
        logits = Neg(size)
    }""")
    return df.parse_onnx(model)
