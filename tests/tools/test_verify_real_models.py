"""How many planted faults verification catches, and whether it passes every right build.

`pytest -m slow -s tests/tools/test_verify_real_models.py` prints the table.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.ir.evaluate import evaluate
from dotfuse.dialects.ir.traits import Trait
from dotfuse.tools.verification.compare import compare
from dotfuse.tools.verification.excuses import find_excuses
from tests.onnx.export import MAKERS, model_path
from tests.quantization.test_real_models import DIMS, samples

pytestmark = pytest.mark.slow

FLAGS = ("f32", "fp16", "bf16", "int8")
# For each input. A fault inside the model costs a run of the reference, so large models have few.
IN_OUTPUTS = 20
INSIDE = {"minilm": 10, "resnet50": 6}
# With these in int8 too, the rows of padding are far off, and verification is right to fail.
KEEP_FLOAT = {"minilm": ["/encoder/layer.*[0-9]/output/dense/*"]}
PROMPT = [464, 3139, 286, 4881, 318, 6342]


def some_run(random, y):
    length = min(random.choice([1, 2, 4, 16, 64]), y.size)
    start = random.integers(y.size - length + 1)
    return slice(start, start + length)


def edge(random, y, old):
    """The last columns of a tile are zeros, lack half their sum, or are added twice."""
    first = random.integers(len(y))
    tile = np.s_[first : first + random.choice([1, 4, 16]), -random.integers(1, 9) :]
    y[tile] = y[tile] * random.choice([0, 0.5, 2])


def row(random, y, old):
    """A row is another row, or zeros."""
    first, second = random.choice(len(y), 2, replace=False)
    y[first] = y[second] * random.integers(2)


def sign(random, y, old):
    y.flat[some_run(random, y)] *= -1


def index(random, y, old):
    """Some elements are read from one place or one row further on."""
    run = some_run(random, y)
    y.flat[run] = np.roll(y, -random.choice([1, y.shape[1]])).flat[run]


def stale(random, y, old):
    """Some elements are left over from other work, whose values may be larger."""
    run = some_run(random, y)
    y.flat[run] = old.flat[run] * random.choice([1, 10])


FAULTS = (edge, row, sign, index, stale)


def spoiled(random, fault, array, old):
    """A copy with the fault in it. A vector is taken as rows of 32."""
    copy = array.astype(np.float64, order="C").reshape(-1)
    width = array.shape[-1] if 1 < array.shape[-1] < array.size else 32
    fault(random, copy[: copy.size // width * width].reshape(-1, width), old)
    return copy.reshape(array.shape).astype(array.dtype)


def decoding_steps(program):
    cache = np.zeros(program.get_parameter_shapes()["cache"].lens, np.float32)
    for position, token in enumerate(PROMPT):
        yield (
            feed := {"token": np.array([token]), "position": np.array([position]), "cache": cache}
        )
        cache = program.eval(feed)[1]


def inputs_of(name, program):
    """Inputs to calibrate on, and others to verify on."""
    if name == "minilm":
        return samples(name)
    if name in ("resnet50", "vit"):
        return [crops[::3] for crops in samples("resnet50")]
    if name == "distilgpt2":
        steps = list(decoding_steps(program))
        return steps[:4], steps[4:]
    return [df.generate_inputs(program, seed=1)], [df.generate_inputs(program)]


def load(name):
    """The model, with the argmax of its first output as its last."""
    program = df.parse_onnx(model_path(name), dims=DIMS.get(name))
    main = program.get_main_module()
    best = df.Builder(main, main.after(max(main.results, key=list(main).index)))(
        "argmax", main.results[0], axis=-1
    )
    main.add_return([*main.results, best], [*program.get_output_names(), "best"])
    return program


@dataclass
class Trial:
    """One right build on one input."""

    verification: object
    got: list
    want: list
    excuses: list

    def counts(self, wrong):
        """Whether a float is moved past its tolerance, and by ten times the build's largest error.

        An argmax is moved as far as the float that it now names is below the right one.
        """
        limits, scores = self.verification.tolerances, self.want[0]
        right, named = (np.take_along_axis(scores, x[-1], -1) for x in (self.got, wrong))
        floats = zip(wrong[:-1], self.got, self.want, self.verification.outputs, strict=False)
        moves = [(np.abs(x - got), want, found) for x, got, want, found in floats if x is not got]
        moves.append((right - named, right, self.verification.outputs[0]))
        return any(
            np.any(
                (moved > limits.atol + limits.rtol * np.abs(want))
                & (moved > 10 * found.largest_difference)
            )
            for moved, want, found in moves
        )

    def catches(self, wrong):
        """As verification decides, but with excuses that are found once for all faults."""
        limits = self.verification.tolerances
        return any(
            not (compare("", x, want, limits).passed or compare("", x, want, limits, excuse).passed)
            for x, got, want, excuse in zip(wrong, self.got, self.want, self.excuses, strict=True)
            if x is not got
        )


def faults_in_outputs(random, got, old):
    """The outputs, each time with a fault in one of them."""
    *floats, best = got
    for _ in range(IN_OUTPUTS):
        for i, y in enumerate(floats):
            for fault in FAULTS:
                yield [*got[:i], spoiled(random, fault, y, old[i]), *got[i + 1 :]]
        wrong, place = best.copy(), random.integers(best.size)
        wrong.flat[place] = (best.flat[place] + random.choice([-1, 1, 32])) % got[0].shape[-1]
        yield [*floats, wrong]


def fault_inside(random, quantized, feed):
    """The outputs of the reference at the build's precision, with a fault in one product."""
    main = quantized.get_main_module()
    victim = random.choice([found for found in main if found.op.has(Trait.ROOT)])

    def plant(found, value):
        if found is victim:
            value[...] = spoiled(random, random.choice(FAULTS), value, np.flip(value))

    return evaluate(main, feed, quantized.context, plant)


def measure(name):
    """Each precision with its counts."""
    program = load(name)
    calibration, feeds = inputs_of(name, program)
    wanted, other = [program.eval(feed) for feed in feeds], program.eval(calibration[0])
    for flag in FLAGS:
        precision = df.Precision(**({} if flag == "f32" else {flag: True}))
        if flag == "int8":
            kept = KEEP_FLOAT.get(name, ())
            precision = df.Precision(int8=True, calibration=calibration, keep_float=kept)
        quantized = program.copy()
        df.quantize(quantized, precision)
        executable = df.compile(quantized, "cpu")
        counts, random = Counter(), np.random.default_rng(0)
        for feed, want in zip(feeds, wanted, strict=True):
            saved = dict(zip(program.get_output_names(), want, strict=True))
            right = df.verify(
                program, inputs=feed, compiled=executable, precision=precision, against=saved
            )
            counts.update({"right": 1, "false alarms": int(not right.passed)})
            if not right.passed:
                print(right)
                continue
            excuses = find_excuses(program, feed, right.tolerances, precision, quantized.copy)
            trial = Trial(right, executable.run(feed), want, excuses)
            inside = (fault_inside(random, quantized, feed) for _ in range(INSIDE.get(name, 0)))
            places = {"in outputs": faults_in_outputs(random, trial.got, other), "inside": inside}
            for place, faults in places.items():
                for wrong in filter(trial.counts, faults):
                    counts.update({place: 1, "missed": int(not trial.catches(wrong))})
        yield flag, counts


def test_planted_faults_are_caught_and_right_builds_pass():
    columns = ("right", "false alarms", "in outputs", "inside", "missed")
    print("\n" + " " * 22 + "".join(f"{column:>14}" for column in columns))
    totals = defaultdict(Counter)
    for name in MAKERS:
        for flag, counts in measure(name):
            totals[flag].update(counts)
            print(f"{name:17}{flag:5}" + "".join(f"{counts[x]:14}" for x in columns), flush=True)
    faults = {flag: total["in outputs"] + total["inside"] for flag, total in totals.items()}
    for flag, total in totals.items():
        alarms = f"{total['false alarms']} false alarms in {total['right']}"
        print(
            f"{flag}: {1 - total['missed'] / faults[flag]:.1%} of {faults[flag]} caught, {alarms}"
        )
    for flag, total in totals.items():
        assert faults[flag] >= 100 and total["missed"] <= 0.01 * faults[flag], flag
        assert not total["false alarms"], flag
