"""These tests need torch, and each export takes seconds, so all of them are slow."""

import pytest


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    from dotfuse.torch_backend import compile_graph

    if "dotfuse" not in module.compiler.list_backends():  # A checkout that is not installed.
        module._dynamo.register_backend(compile_graph, "dotfuse")
    module.compiler.reset()
    module.manual_seed(0)
    with module.no_grad():
        yield module
