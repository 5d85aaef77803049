"""Graphs that change their inputs and buffers, or return views of them."""

import pytest

from dotfuse import UnsupportedError
from tests.torch_backend.support import compiles, output_lens

pytestmark = pytest.mark.slow


def test_inputs_are_changed_whatever_their_layout(torch):
    def change(x, y, total, at):
        x.mul_(2)[0].relu_()
        y.T.add_(x.T)
        total.index_put_((at,), x[:2, 0], accumulate=True)

    inputs = (torch.randn(3, 4), torch.randn(4, 3).T, torch.zeros(5), torch.tensor([1, 1]))
    assert len(compiles(torch, change, [inputs] * 2, target="cpu")) == 1


def test_only_the_rows_that_change_are_computed_and_stored(torch):
    def store(a, b, c, d, at, rows):
        a.index_copy_(1, at, rows * 2)
        b[:, at] = rows + 1
        c[:, 5:7] = rows - 1
        c[1, 9] += 1
        c.scatter_(1, at.view(1, 2, 1), rows)
        d[1].index_copy_(0, at, rows[0] * 3)
        return a.sum() + d.sum()

    caches = [torch.randn(2, 100, 3) for _ in range(4)]
    calls = [(*caches, torch.tensor(at), torch.randn(2, 2, 3)) for at in ([3, 4], [99, 0])]
    [program] = compiles(torch, store, calls, target="cpu")
    assert [lens for lens in output_lens(program) if 100 in lens] == []


def test_a_slice_whose_place_varies(torch):
    def store(cache, row, at):
        cache[at : at + 1] = row.exp()

    cache = torch.zeros(50, 3)
    calls = [(cache, torch.randn(1, 3), at) for at in (2, 3, 48)]
    [program] = compiles(torch, store, calls, dynamic=True)
    assert [lens for lens in output_lens(program) if lens and lens[0] != 1] == []


@pytest.mark.parametrize("inference", [False, True])
def test_buffers_and_parameters_are_changed_with_one_compile(torch, inference):
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(0))
            self.mean, self.scale = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))

        def forward(self, x):
            self.calls += 1
            self.mean.lerp_(x, 0.25)
            return self.mean * self.scale / self.calls

    with torch.inference_mode(inference), torch.no_grad():
        [program] = compiles(torch, Running(), [(torch.randn(3),) for _ in range(3)])
    assert len(program.get_parameter_shapes()) == 3


def test_a_batch_norm_in_training_keeps_its_statistics(torch):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3)).train()
    assert len(compiles(torch, model, [(torch.randn(4, 3),) for _ in range(2)])) == 1


def test_views_still_share_memory_after_a_graph_break(torch):
    def broken(x):
        row, y = x[1:].T, x * 2
        flat = y.view(-1)
        torch._dynamo.graph_break()
        row.add_(1)
        flat.neg_()
        torch._dynamo.graph_break()
        return y + x

    calls = [(torch.randn(n + 1, 3)[1:],) for n in (4, 6)]
    compiles(torch, broken, calls, dynamic=True)
    same = torch.compile(lambda x: x.add_(1), backend="dotfuse", options={"target": "ref"})
    assert same(x := torch.zeros(2)) is x
    assert x.tolist() == [1, 1]


def test_a_write_that_another_input_would_see_is_refused(torch):
    add = torch.compile(lambda a, b: a.add_(1) * b, backend="dotfuse", options={"target": "ref"})
    x = torch.ones(6)
    assert add(x[:3], x[3:]).tolist() == [2] * 3
    with pytest.raises(UnsupportedError, match="a and b share memory"):
        add(x[:3], x[2:5])
    assert x.tolist() == [2, 2, 2, 1, 1, 1]
