"""Comparing a compiled function with torch's own eager run."""

import copy

import pytest

from tests.support import relative_error


def compiles(torch, function, calls, **options):
    """Checks the results of each call, and what it leaves in its arguments and the model.

    Gives the programs that were compiled.
    """
    seen, eager = [], copy.deepcopy(function)
    settings = {"target": options.pop("target", "ref"), "prepare": seen.append}
    compiled = torch.compile(function, backend="dotfuse", options=settings, **options)
    for arguments in calls:
        copies = copy.deepcopy(arguments)
        got, want = (compiled(*arguments), arguments), (eager(*copies), copies)
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
        if isinstance(function, torch.nn.Module):
            torch.testing.assert_close(function.state_dict(), eager.state_dict())
    return seen


def output_lens(program):
    return [shape.lens for shape in program.get_output_shapes()]


def language_model(family, layers=2, **settings):
    """Tiny layers, with weights large enough that each token depends on those before it."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 4}
    if family != "gpt2":
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2}
    tokens = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.3, **sizes, **tokens, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generated(torch, model, lengths, steps, target, **settings):
    """Compares the tokens and logits of each prompt. Gives the programs after each prompt."""
    settings |= {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False}
    settings |= {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    prompts = [torch.randint(3, 64, (1, n), device=model.device) for n in lengths]
    eager, seen, after = copy.deepcopy(model), [], []
    options = {"target": target, "prepare": seen.append}
    model.forward = torch.compile(model.forward, backend="dotfuse", options=options, fullgraph=True)
    for prompt in prompts:
        got, want = (x.generate(prompt, disable_compile=True, **settings) for x in (model, eager))
        assert got.sequences.tolist() == want.sequences.tolist()
        for ours, theirs in zip(got.logits, want.logits, strict=True):
            assert relative_error(ours.cpu(), theirs.cpu()) < 1e-4
        after.append(list(seen))
    return after
