"""How a converter turns integer tensors into lengths."""

import numpy as np

import dotfuse as df
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.onnx.constants import Constants
from dotfuse.dialects.onnx.node import Node


def test_a_shape_takes_one_wait_and_a_value_is_measured_once():
    program = df.Program()
    main = program.get_main_module()
    node = Node(main, Constants(), ["/decoder/Reshape_1"])
    x = node(Parameter("x", df.Shape("i32", [2])))

    def doubled():
        return node.convert(node.mul(x, 2), df.Shape("i64").dtype)

    shape = node.concat([node.constant([-1]), doubled()], 0)
    inferred, n, m = node.lengths(shape, most=[None, 6, None])
    assert (inferred, str(n), n.max, str(m)) == (-1, "reshape_1", 6, "reshape_1_2")
    assert node.lengths(node.at(doubled(), 0, 1)) == [m]
    assert node.ints(node.add(shape, 1), "shape") == [0, n + 1, m + 1]
    (signed,) = node.lengths(node.at(node("neg", x), 0, 0), least=-4)
    main.add_return([node.iota(n), node.iota(m), node.constant(signed)])
    assert [x.name for x in main].count("measure") == 2
    first, second, value = program.eval({"x": np.int32([3, 1])})
    assert (len(first), len(second), value) == (6, 2, -3)
