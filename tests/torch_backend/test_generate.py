"""Under transformers' `generate`: eager's greedy tokens, from a few compiles."""

import pytest

from tests.torch_backend.support import generated, language_model, output_lens

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*compiles")]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_default_cache(torch, family):
    after = generated(torch, language_model(family), (5, 7, 11), 12, "cpu")
    assert list(map(len, after)) == [3, 4, 4]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_static_cache(torch, family):
    model = language_model(family)
    after = generated(torch, model, (5, 7, 11), 12, "cpu", cache_implementation="static")
    assert list(map(len, after)) == [2, 4, 4]
    assert [lens for lens in output_lens(after[0][1]) if 5 + 12 - 1 in lens] == []


def test_a_cache_with_a_sliding_window(torch):
    [programs] = generated(torch, language_model("mistral", sliding_window=8), (5,), 16, "ref")
    assert len(programs) <= 5


def test_transformers_may_compile_the_steps_itself(torch):
    from transformers import CompileConfig

    model, seen = language_model("llama"), []
    config = CompileConfig(
        backend="dotfuse", options={"target": "ref", "prepare": seen.append}, mode=None
    )
    config._compile_all_devices = True
    settings = {"max_new_tokens": 8, "cache_implementation": "static", "pad_token_id": 0}
    for prompt in torch.randint(3, 64, (2, 2, 5)):
        got = model.generate(prompt, compile_config=config, **settings)
        assert got.tolist() == model.generate(prompt, **settings).tolist()
    assert len(seen) == 1


@pytest.mark.parametrize(("cache", "compiles"), [(None, 3), ("static", 2)])
def test_distilgpt2(torch, cache, compiles):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    [programs] = generated(torch, model, (6,), 50, "cpu", cache_implementation=cache)
    assert len(programs) == compiles
