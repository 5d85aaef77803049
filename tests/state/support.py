"""Small models that keep a state, built as exporters write them."""

import numpy as np

import dotfuse as df

VOCABULARY, HEADS, WIDTH = 32, 2, 8


def decoder(batch=None, layers=2):
    """A causal language model with a past. `keep_state` has not been called on it."""
    batch = batch or df.Dim(1, 8, 1, name="batch")
    new, past = df.Dim(1, 600, 8, name="new"), df.Dim(0, 600, name="past")
    program = df.Program()
    main, hidden = program.get_main_module(), HEADS * WIDTH
    build, random = df.Builder(main), np.random.default_rng(0)

    def dense(x, columns):
        weights = random.normal(0, hidden**-0.5, (hidden, columns)).astype(np.float32)
        rows = build.reshape(x, [batch * new, hidden])
        return build.reshape(build("dot", rows, build.literal(weights)), [batch, new, columns])

    def heads(x):
        return build.transpose(build.reshape(x, [batch, new, HEADS, WIDTH]), [0, 2, 1, 3])

    ids = main.add_parameter("input_ids", df.Shape("i64", [batch, new]))
    mask = main.add_parameter("attention_mask", df.Shape("i64", [batch, past + new]))
    table = build.literal(random.normal(size=(VOCABULARY, hidden)).astype(np.float32))
    queries = build.reshape(build("iota", length=new, start=past), [new, 1])
    later = build.elementwise("greater", build("iota", length=past + new), queries)
    padding = build.elementwise("equal", build.reshape(mask, [batch, 1, 1, past + new]), 0)
    hides = build.elementwise("logical_or", later, padding)
    x, presents = build("gather", table, ids), {}
    for layer in range(layers):
        q, cached = heads(dense(x, hidden)), []
        for kind in ("key", "value"):
            shape = df.Shape("f32", [batch, HEADS, past, WIDTH])
            old = main.add_parameter(f"past_key_values.{layer}.{kind}", shape)
            cached.append(build("concat", old, heads(dense(x, hidden)), axis=2))
            presents[f"present.{layer}.{kind}"] = cached[-1]
        scores = build("dot", q, build.transpose(cached[0], [0, 1, 3, 2]))
        weights = build("softmax", build.elementwise("where", hides, -1e30, scores), axis=-1)
        mixed = build.transpose(build("dot", weights, cached[1]), [0, 2, 1, 3])
        x = build("add", x, dense(mixed, hidden))
    main.add_return([dense(x, VOCABULARY), *presents.values()], ["logits", *presents])
    return program


def step_inputs(tokens, held):
    """For `decoder`, whose state holds so many positions."""
    ids = np.asarray(tokens, np.int64)
    mask = np.ones((len(ids), held + ids.shape[1]), np.int64)
    return {"input_ids": ids, "attention_mask": mask}


def stateful(program, ties=None):
    program = df.parse_text(program) if isinstance(program, str) else program
    df.keep_state(program, ties)
    return program
