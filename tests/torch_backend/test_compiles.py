"""When torch.compile's backend compiles, and what it says."""

import logging
import warnings

import pytest

from dotfuse import InputError, UnsupportedError
from tests.torch_backend.support import compiles

pytestmark = pytest.mark.slow


def test_torch_compile(torch):
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(16, 3)
    )
    compiled = torch.compile(model.eval(), backend="dotfuse", options={"target": "cpu"})
    with torch.no_grad():
        for batch in (2, 3, 2):
            x = torch.randn(batch, 2, 4, 4)
            torch.testing.assert_close(compiled(x), model(x))
        for changed in (model[0].weight, model[1].running_mean):
            changed.add_(1)
            torch.testing.assert_close(compiled(x), model(x))
        halved = torch.compile(lambda a: (a.T / 2, a.sum() > 0), backend="dotfuse")
        a = torch.ones(2, 3, dtype=torch.bfloat16)
        torch.testing.assert_close(halved(a), (a.T / 2, torch.tensor(True)))


@pytest.mark.filterwarnings("error:.*compiles .*for each")
def test_compiles_a_dynamic_graph_once(torch, monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)  # It has no ONNX form.
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    calls = [(torch.randn(batch, n, 16),) for batch, n in [(3, 5), (2, 9), (7, 70), (4, 4)]]
    [program] = compiles(torch, layer, calls, dynamic=True, target="cpu")
    assert [dim.typical for dim in program.dims.values()] == [3, 5]


def test_compiles_in_a_float_only_if_it_is_an_attribute(torch):
    def leaky(x, slope, scale):
        return torch.nn.functional.leaky_relu(x, slope) * scale

    calls = [
        (torch.randn(n), *floats) for n, *floats in [(3, 0.1, 2.0), (4, 0.1, 3.0), (5, 0.4, 3.0)]
    ]
    assert len(compiles(torch, leaky, calls, dynamic=True)) == 2


@pytest.mark.filterwarnings("error:.*compiles .*for each")
def test_torch_opens_a_size_once_it_has_changed(torch):
    def pooled(x):
        rows, columns = x.shape
        return (x + torch.arange(columns)).reshape(rows * columns) / rows

    seen = compiles(torch, pooled, [(torch.randn(n, 3),) for n in (2, 4, 5, 9)])
    assert [len(program.dims) for program in seen] == [0, 1]


def test_torch_says_when_its_export_cannot_leave_sizes_open(torch, monkeypatch):
    def export(module, examples, dynamic_shapes):
        assert dynamic_shapes is None, "only fixed sizes"
        return real(module, examples)

    real = torch.export.export
    monkeypatch.setattr(torch.export, "export", export)
    calls = [(torch.randn(n),) for n in (3, 4, 3)]
    with pytest.warns(UserWarning, match="for each shape.*only fixed sizes"):
        assert len(compiles(torch, lambda x: x * len(x), calls, dynamic=True)) == 2


def test_torch_exports_again_where_an_export_does_not_hold(torch, monkeypatch):
    def export(module, examples, dynamic_shapes):
        forward = module.forward
        module.forward = lambda *data: [x[:4] if x.shape[0] <= 4 else x for x in forward(*data)]
        return real(module, examples, dynamic_shapes=dynamic_shapes)

    real = torch.export.export
    monkeypatch.setattr(torch.export, "export", export)
    calls = [(torch.randn(n),) for n in (3, 9, 3, 12)]
    with pytest.warns(UserWarning, match="holds only at some sizes"):
        assert len(compiles(torch, lambda x: -x, calls, dynamic=True)) == 2


def test_torch_passes_numbers_in_and_lengths_out(torch):
    def broken(x, count, scale):
        y, half = x[:count] * scale, x.shape[0] // 2
        torch._dynamo.graph_break()
        assert isinstance(half, int)
        return y.sum(0) + x[:half].sum(0)

    calls = [(torch.randn(n, 3), k, s) for n, k, s in [(8, 2, 0.5), (9, 3, 0.5), (12, 3, 2.0)]]
    compiles(torch, broken, [*calls, (torch.randn(3, 10).T, 4, 2.0)], dynamic=True)


def test_an_integer_that_is_no_length_stays_open(torch):
    def positions(x, start):
        return x + torch.arange(start, start + 3), torch.ones(start)

    calls = [(torch.randn(3), start) for start in (5, 6, 40, 2)]
    assert len(compiles(torch, positions, calls, dynamic=True, target="cpu")) == 1


def test_an_integer_that_no_length_could_be_is_compiled_in(torch):
    calls = [(torch.arange(3), n) for n in (5, -2, 2**40, 7, -2)]
    assert len(compiles(torch, lambda x, n: x * n, calls, dynamic=True)) == 3


def test_it_says_why_it_compiles_and_nothing_else(torch, caplog, capfd):
    norm = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).eval()

    def normalize(x):
        return norm(x)

    compiled = torch.compile(normalize, backend="dotfuse", options={"target": "ref"})
    changes = [None, norm[0].weight, norm[0].running_var, norm[0].running_var, None]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for changed, rows in zip(changes, (3, 3, 3, 3, 4), strict=True):
            if changed is not None:
                changed.add_(1)
            x = torch.randn(rows, 2)
            torch.testing.assert_close(compiled(x), norm(x))
    reasons = ["first call", "weight changed", "running_var changed, and will", "size mismatch"]
    messages = [x.message for x in caplog.records if x.levelno >= logging.WARNING]
    assert len(messages) == len(reasons), messages
    for message, reason in zip(messages, reasons, strict=True):
        assert message.startswith("dotfuse compiles normalize (test_compiles.py:")
        assert reason in message
    assert [str(x.message) for x in caught if x.category is not DeprecationWarning] == []
    assert capfd.readouterr() == ("", "")


def test_parameters_that_keep_changing_become_inputs(torch, monkeypatch):
    monkeypatch.setattr("dotfuse.torch_backend._KEPT", 2)
    seen, layers = [], [torch.nn.Linear(2, 2) for _ in range(4)]
    options = {"target": "ref", "prepare": seen.append}
    apply = torch.compile(lambda layer, x: layer(x), backend="dotfuse", options=options)
    with pytest.warns(UserWarning, match="parameters as inputs"):
        for layer in layers:
            torch.testing.assert_close(apply(layer, x := torch.randn(1, 2)), layer(x))
    assert [len(program.get_parameter_shapes()) for program in seen] == [1, 3]


def test_a_graph_that_cannot_be_exported_is_refused_and_not_run_eagerly(torch):
    with pytest.raises(UnsupportedError, match=r"cannot export.*linalg_qr"):
        torch.compile(lambda x: torch.linalg.qr(x)[0], backend="dotfuse")(torch.eye(2))


def test_a_large_input_is_read_where_it_lies_and_an_index_is_checked(torch, monkeypatch):
    from dotfuse.runtime.cpu.queue import HostQueue

    def upload(queue, arrays, targets):
        uploaded.extend(array.size for array in arrays)
        real(queue, arrays, targets)

    uploaded, real = [], HostQueue.upload
    monkeypatch.setattr(HostQueue, "upload", upload)
    pick = torch.compile(lambda x, i: x[i] * 2, backend="dotfuse", options={"target": "cpu"})
    rows = torch.tensor([3, 200])
    for table in (torch.randn(256, 256), torch.randn(256**2 + 1)[1:].view(256, 256)):
        torch.testing.assert_close(pick(table, rows), table[rows] * 2)
    assert uploaded == [rows.nbytes] * 2
    with pytest.raises(InputError, match="256"):
        pick(table, rows * 2)


def test_a_repeated_call_writes_its_results_in_place(torch, monkeypatch):
    def several(x, y):
        total = x + y
        return total, total.clone(), y.clone(), total.sum(1) > 0, x.half()[1:] * 2

    from dotfuse.torch_backend import tensors

    copies, copy = [], tensors.copy_arrays
    monkeypatch.setattr(tensors, "copy_arrays", lambda *x: copies.append(copy(*x)))
    lengths = [130, 130, 131, 130, 131]
    calls = [(torch.randn(n, 128), torch.randn(n, 128)) for n in lengths]
    calls.append((torch.randn(130 * 128 + 1)[1:].view(130, 128), calls[0][1]))
    assert len(compiles(torch, several, calls, dynamic=True, target="cpu")) == 1
    assert len(copies) == 2
