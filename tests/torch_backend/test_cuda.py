"""CUDA tensors stay on their card and in the order of their stream."""

import pytest

import dotfuse as df
from dotfuse import UnsupportedError
from dotfuse.runtime.cuda.queue import CudaQueue
from tests.runtime.programs import BRANCH
from tests.support import require
from tests.torch_backend.support import compiles, generated, language_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _card(torch):
    require("cuda")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")


@pytest.fixture
def off_the_host(monkeypatch):
    """Call it once the compile is done. Any copy to or from the host then fails."""

    def forbid():
        for name in ("upload", "download"):
            monkeypatch.setattr(CudaQueue, name, lambda *_: pytest.fail("data crossed the host"))

    return forbid


def test_tensors_stay_on_the_last_card(torch, off_the_host):
    card = torch.device("cuda", torch.cuda.device_count() - 1)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).to(card)
    compiled, x = torch.compile(model, backend="dotfuse"), torch.randn(33, device=card)
    compiled(x[:32].view(4, 8))
    off_the_host()
    for given in (x[:32].view(4, 8), x[1:].view(4, 8)):
        torch.testing.assert_close(compiled(given), model(given), atol=1e-3, rtol=1e-3)


def test_torchs_precision_of_matrix_products_is_followed(torch):
    model, x = torch.nn.Linear(512, 1024).cuda(), torch.randn(2048, 512, device="cuda")
    compiled, exact = torch.compile(model, backend="dotfuse"), model(x)
    errors = []
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors.append(float((compiled(x) - exact).norm() / exact.norm()))
    assert 1e-3 > errors[0] > 1e-5 > errors[1]


def test_a_call_takes_its_place_on_another_stream(torch, off_the_host):
    compiled = torch.compile(lambda x: x * 2 + 1, backend="dotfuse")
    x = torch.zeros(1 << 24, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    off_the_host()
    with torch.cuda.stream(torch.cuda.Stream()):
        for busy in (torch.cuda.current_stream(), torch.cuda.default_stream()):
            with torch.cuda.stream(busy):
                torch.cuda._sleep(100_000_000)
            doubled = compiled(x.fill_(3) + 0)
            x.zero_()
            assert doubled.eq(7).all().item()


def test_capture_is_refused(torch):
    compiled, x = torch.compile(lambda x: -x, backend="dotfuse"), torch.ones(4, device="cuda")
    compiled(x)
    with (
        pytest.raises(UnsupportedError, match="captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        compiled(x + 1)


def test_memory_that_moves_between_calls(torch):
    """Run it with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True too."""

    def step(x, cache, at, scale):
        cache.index_copy_(0, at, x[:1] * scale)
        return x.clone(), cache.sum(0)

    cache, scale = torch.zeros(8, 4096, device="cuda"), torch.tensor(2.0)
    calls = [
        (torch.randn(3000, 4096, device="cuda"), cache, torch.tensor([i]).cuda(), scale)
        for i in range(4)
    ]
    assert len(compiles(torch, step, calls, target=None)) == 1


def test_a_copy_in_a_graph_follows_an_input_between_allocators(torch):
    """Run it with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True too."""
    executable = df.compile(df.parse_text(BRANCH), "cuda")
    tensors = [torch.randn(5, device="cuda") for _ in range(2)]
    for x in (*tensors, tensors[0].cpu().numpy(), tensors[1]):
        [y] = executable.submit({"flag": False, "x": x})
        assert y.numpy().tolist() == x.tolist()


def test_open_sizes_and_integers(torch):
    def positions(x, start):
        return x.bfloat16() + torch.arange(start, start + len(x), device=x.device), len(x) * 2

    calls = [(torch.ones(n, device="cuda"), start) for n, start in [(3, 5), *[(6, 9)] * 10]]
    assert len(compiles(torch, positions, calls, dynamic=True, target=None)) == 1


@pytest.mark.parametrize(("cache", "count"), [(None, 3), ("static", 2)])
def test_generate(torch, cache, count):
    model = language_model("llama", layers=1).cuda()
    [programs] = generated(torch, model, (5,), 12, None, cache_implementation=cache)
    assert len(programs) == count
