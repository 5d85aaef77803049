"""Small models, and faults to plant in them."""

from dataclasses import dataclass

import numpy as np
import onnx

import dotfuse as df
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes

LAYERS = """
    x = @param:x -> f32[4,8]
    w1 = @literal{seed=1} -> f32[8,16]
    w2 = @literal{seed=2} -> f32[16,8]
    first = tanh(x) from "first"
    side = sigmoid(x) from "side"
    up = dot(first, w1) from "up"
    active = relu(up) from "active"
    turned = transpose[permutation={1,0}](w2) from "turned"
    back = transpose[permutation={1,0}](turned) from "back"
    down = dot(active, back) from "down"
    joined = add(down, side) from "joined"
    last = softmax(joined) from "last"
    @return[names={y}](last)
"""


@dataclass
class Plant:
    """A pass that spoils the last value that a node computes: it reverses it, then shifts it."""

    node: str
    name: str = "plant"

    def apply(self, module):
        chosen = [x for x in module if self.node in x.origin and x.inputs and x.name != "@return"]
        for victim in chosen[-1:]:
            build = df.Builder(module, module.after(victim), victim.origin)
            reverse = build("reverse", victim, axes=range(victim.shape.rank))
            module.replace_instruction(victim, build.elementwise("add", reverse, 1))


@dataclass
class Target:
    """Runs passes, then leaves the program to the reference. It counts its compiles."""

    faults: tuple = ()
    late_faults: tuple = ()
    fuses: bool = True
    compiles: int = 0
    name = "test"
    context = None

    @property
    def passes(self):
        self.compiles += 1
        real = [*optimization_passes(), *fusion_passes()] if self.fuses else []
        return [*self.faults, *real, *self.late_faults]


@dataclass
class Results:
    """A pass that puts other results in place of the program's."""

    make: object
    name: str = "results"

    def apply(self, module):
        if module.name == "main":
            results = module.results
            module.add_return(self.make(df.Builder(module, module.after(*results)), *results))


def giving(make):
    return Target((Results(make),), fuses=False)


def verify_outputs(program, inputs, *outputs, **options):
    """Verifies a target that gives these outputs, whatever it is asked to compute."""
    target = giving(lambda build, *_: [build.literal(np.asarray(x)) for x in outputs])
    return df.verify(program, target, inputs, **options)


def embedding_model():
    """ids[batch, length] -> gather -> MatMul -> Relu, with names as awkward as people's."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        embed (int64[batch, length] ids, float[4] "the 'bias'=é") => (float[batch, length, 4] y) {
            [lookup] rows = Gather(table, ids)
            ["/layer/<b>MatMul</script>"] product = MatMul(rows, weights)
            [shift] shifted = Add(product, "the 'bias'=é")
            [activate] y = Relu(shifted)
        }""")
    for name, lens in (("table", (10, 20)), ("weights", (20, 4))):
        values = df.generate_literal(df.Shape("f32", lens), len(name))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


BIAS = "the 'bias'=é"


def embed(ids, bias):
    """What `embedding_model` means, in numpy."""
    table, weights = map(onnx.numpy_helper.to_array, embedding_model().graph.initializer)
    return np.maximum(table[ids] @ weights + bias, 0)
