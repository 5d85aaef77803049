"""Small models for tests, and the peers that they are compared with."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper


def peer(model, save_optimized=None):
    """An onnxruntime session, which runs the model as written unless asked to optimize it."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = levels.ORT_DISABLE_ALL
    if save_optimized:
        options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(save_optimized)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def text_model(text, opset=21, domains=""):
    """A model in ONNX's text syntax."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {text}')


class Fixed:
    """Marks an input of `single_node` as an initializer."""

    def __init__(self, value, dtype=np.int64):
        self.array = np.asarray(value, getattr(value, "dtype", dtype))


def single_node(op, *inputs, opset=21, outputs=1, domain="", **attributes):
    """A model of one node, and its inputs by name. An input or attribute of None is left out."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    feed = {name: np.asarray(x) for name, x in given.items() if not isinstance(x, Fixed)}
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(x.array, name) for name, x in given.items() if name not in feed],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(domain or "com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed
