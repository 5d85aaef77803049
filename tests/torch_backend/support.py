"""Comparing a compiled function with torch's own eager run."""

import copy

import pytest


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


def language_model(family, **settings):
    """Two tiny layers, with weights large enough that each token depends on those before it."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family != "gpt2":
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2}
    tokens = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.3, **sizes, **tokens, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()
