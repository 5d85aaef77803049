"""Programs that are large in nodes or in weights."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import dotfuse as df
from dotfuse.dialects.files import open_atomically, write_atomically


def long_program(nodes: int) -> df.Program:
    """Residual blocks that give every kind of pass work: views, dots, reductions, constants."""
    program = df.Program()
    main = program.get_main_module()
    build = df.Builder(main)
    random = np.random.default_rng(0)
    x = main.add_parameter("x", df.Shape.of(np.empty((16, 32), np.float32)))
    while len(main) < nodes:
        weights = build.literal(random.standard_normal((32, 32), np.float32))
        bias = build.literal(random.standard_normal(32, np.float32))
        y = build("dot", x, build.transpose(weights, (1, 0)))
        y = build("relu", build.elementwise("add", y, bias))
        y = build("softmax", build.reshape(y, (16, 4, 8)), axis=2)
        x = build("add", x, build.reshape(y, (16, 32)))
    main.add_return([x])
    return program


def write_heavy_model(megabytes: int, path: Path) -> None:
    """A chain of 64 matrix products whose distinct f32 weights lie in a file beside the model."""
    layers = 64
    width = round((megabytes * 2**20 / layers / 4) ** 0.5)
    matrix = np.random.default_rng(0).standard_normal((width, width), np.float32) * width**-0.5
    data = path.with_suffix(".data")
    nodes, initializers = [], []
    with open_atomically(data) as file:
        for layer in range(layers):
            tensor = onnx.TensorProto(
                name=f"w{layer}",
                dims=matrix.shape,
                data_type=onnx.TensorProto.FLOAT,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            place = {"location": data.name, "offset": file.tell(), "length": matrix.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write((matrix * (1 + layer / layers)).tobytes())
            initializers.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"y{layer}"]))
            nodes.append(helper.make_node("Relu", [f"y{layer}"], [f"x{layer + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{layer}", onnx.TensorProto.FLOAT, (16, width))
        for layer in (0, layers)
    )
    graph = helper.make_graph(nodes, "heavy", [first], [last], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    write_atomically(path, model.SerializeToString())
