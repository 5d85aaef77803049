"""The precision options, and the functions that apply them to a program in place."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import blaming
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.generate import generate_inputs
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.program import Program
from dotfuse.pipelines.pipeline import canonical_passes, named_passes
from dotfuse.pipelines.quantization import eight_bit, int4
from dotfuse.pipelines.quantization.budget import Change, Report, meet_budget
from dotfuse.pipelines.quantization.calibration import (
    Sample,
    checked_samples,
)
from dotfuse.pipelines.quantization.epilogues import shorten_epilogues
from dotfuse.pipelines.quantization.floats import NarrowFloats, narrowable
from dotfuse.pipelines.quantization.int4 import DEFAULT_BLOCK_SIZE, has_float_weights
from dotfuse.pipelines.quantization.layers import (
    Exemptions,
    layer_name,
    layer_roots,
    mark_matches,
    name_layers,
)

_EIGHT_BIT = ("int8", "fp8")
_SIXTEEN_BIT = {"fp16": DType.F16, "bf16": DType.BF16}
_INT4 = "int4_weights"
_SHARE = "eliminate_common_subexpression"


@dataclass(frozen=True, kw_only=True)
class Precision:
    """A choice of narrower number types, for `quantize` and `verify`.

    `fp16` or `bf16` may be combined with one of `int8`, `fp8` and `int4_weights`. The 16-bit type
    then applies to whatever the other leaves in floats.
    """

    fp16: bool = False
    """Whether to store and multiply in f16."""
    bf16: bool = False
    """Whether to store and multiply in bf16."""
    int8: bool = False
    """Whether dots and convolutions multiply 8-bit integers."""
    fp8: bool = False
    """Whether dots and convolutions multiply 8-bit floats."""
    int4_weights: bool = False
    """Whether the weights of dots, and embedding tables, are stored in 4 bits."""
    calibration: Iterable[Sample] | None = None
    """Samples of real inputs, each a dict from names to arrays. They are read once, and decide the
    ranges of 8-bit types, the rounding of 4-bit weights, and whether `max_error` is met.
    """
    percentile: float | None = None
    """The percentage of magnitudes that an 8-bit range covers, such as 99.99. None covers all."""
    block_size: int = DEFAULT_BLOCK_SIZE
    """How many 4-bit weights share a scale."""
    keep_float: Sequence[str] = ()
    """Shell patterns for the names of nodes, or of operators, that keep their present types."""
    max_error: float | None = None
    """The relative error that no output may exceed on any sample. As few layers as possible stay in
    a higher precision to meet it.
    """

    def __post_init__(self) -> None:
        if isinstance(self.keep_float, str):
            object.__setattr__(self, "keep_float", (self.keep_float,))
        if isinstance(self.calibration, Mapping):
            object.__setattr__(self, "calibration", [self.calibration])
        for rivals in (_SIXTEEN_BIT, (*_EIGHT_BIT, _INT4)):
            flags = [f"--{name.replace('_', '-')}" for name in rivals if name in self.names]
            if len(flags) > 1:
                raise InputError(f"{' and '.join(flags)} exclude each other; choose one")
        if self.percentile is not None and not 50 < self.percentile <= 100:
            raise InputError(
                f"--percentile is {self.percentile}; give one such as 99.99, up to 100"
            )
        if self.max_error is not None and not self.max_error > 0:
            raise InputError(f"--max-error is {self.max_error}; give a ratio above 0, such as 0.01")
        if self.block_size < 1:
            raise InputError(f"the block size is {self.block_size}; give one such as 32")
        if not self and (self.max_error is not None or self.keep_float):
            flag = "--keep-float" if self.keep_float else "--max-error"
            raise InputError(f"{flag} needs a precision to lower to, such as --fp16 or --int8")

    @property
    def names(self) -> list[str]:
        """The chosen precisions, in the order that they are applied."""
        return [name for name in (*_EIGHT_BIT, *_SIXTEEN_BIT, _INT4) if getattr(self, name)]

    def __bool__(self) -> bool:
        return bool(self.names)


@blaming("quantization")
def quantize(program: Program, precision: Precision, target: object = None) -> Report:
    """Changes a program, in place, to compute in the types of a `Precision`.

    Its inputs and outputs keep their types. `target` is a result of `get_target`, and matters only
    for choosing the kind of fp8 that its device multiplies. Print the result to see which layers
    `max_error` kept in a higher precision.
    """
    if not precision:
        return Report()
    if program.is_compiled():
        raise InputError("the program is already compiled; quantize it before compiling it")
    mark_matches(program, precision.keep_float)
    program.apply(canonical_passes())
    name_layers(program)
    main, calibrates = program.get_main_module(), precision.int8 or precision.fp8
    byte = DType.I8 if precision.int8 else _fp8_of(target)
    fits_weights = precision.int4_weights and _has_samples(precision)
    if not (calibrates or fits_weights) and precision.max_error is None:
        _lower(program, precision, byte, {}, {})
        return Report()

    samples: Iterable[dict[str, Array]] = checked_samples(main, _samples(program, precision))
    samples = samples if precision.max_error is None else list(samples)
    statistics = eight_bit.measure(main, samples, precision.percentile) if calibrates else {}
    moments = int4.measure(main, samples) if fits_weights else {}

    def without(kept: Collection[Change]) -> Program:
        return _lower(program.copy(), precision, byte, statistics, moments, kept)

    report = Report()
    if precision.max_error is not None:
        changes = _changes(program, precision)
        report = meet_budget(program, changes, without, list(samples), precision.max_error)
    kept = [Change(x.precision, x.layer) for x in report.kept]
    _lower(program, precision, byte, statistics, moments, kept)
    return report


def _fp8_of(target: object) -> DType:
    """f8e4m3fn, unless the device's matrix instructions take f8e4m3fnuz, as gfx942's do."""
    device = getattr(target, "device", None)
    shapes = device.matrix_shapes if isinstance(device, Device) else ()
    fnuz = any(shape.operand is DType.F8E4M3FNUZ for shape in shapes)
    return DType.F8E4M3FNUZ if fnuz else DType.F8E4M3FN


def _has_samples(precision: Precision) -> bool:
    given = precision.calibration
    return given is not None and (not isinstance(given, Sequence) or bool(given))


def _samples(program: Program, precision: Precision) -> Iterable[Sample]:
    if precision.calibration is not None and _has_samples(precision):
        return precision.calibration
    warnings.warn(
        "no calibration data was given, so generated inputs stand in for it, and results on real "
        "inputs may be far off; give samples of real ones with --calibration",
        stacklevel=3,
    )
    return [generate_inputs(program)]


def _changes(program: Program, precision: Precision) -> list[Change]:
    """Each layer that a chosen precision would touch."""
    changes: dict[Change, None] = {}
    for module in program.modules:
        roots, exempt = layer_roots(module), Exemptions(precision.keep_float).within(module)
        for name in precision.names:
            if name in _EIGHT_BIT:
                touched = eight_bit.products(module) if module is program.get_main_module() else []
            else:
                touched = list(filter(has_float_weights if name == _INT4 else narrowable, module))
            layers = (layer_name(roots[found]) for found in touched if found not in exempt)
            changes.update({Change(name, layer): None for layer in layers})
    return list(changes)


def _lower(
    program: Program,
    precision: Precision,
    byte: DType,
    statistics: eight_bit.Calibration,
    moments: int4.Calibration,
    kept: Collection[Change] = (),
) -> Program:
    main = program.get_main_module()
    for name in precision.names:
        layers = frozenset(change.layer for change in kept if change.precision == name)
        exemptions = Exemptions(precision.keep_float, layers)
        if name in _EIGHT_BIT:
            eight_bit.insert_pairs(main, byte, statistics, exemptions.within(main))
            program.apply(named_passes(_SHARE, "simplify_qdq", _SHARE, "narrow_storage", _SHARE))
        elif name in _SIXTEEN_BIT:
            narrowing = NarrowFloats(_SIXTEEN_BIT[name], exemptions)
            program.apply([narrowing, *named_passes(_SHARE, "narrow_storage", _SHARE)])
        else:
            int4.shrink_weights(program, precision.block_size, exemptions, moments)
    if precision.int8 or precision.fp8:
        program.apply([shorten_epilogues()])
    return program


def quantize_fp16(program: Program, *, keep_float: Sequence[str] = ()) -> None:
    """Changes a program, in place, to store and multiply in f16.

    Norms, softmax and sums stay in f32, and masks stay finite. `keep_float` is as in `Precision`.
    """
    quantize(program, Precision(fp16=True, keep_float=keep_float))


def quantize_bf16(program: Program, *, keep_float: Sequence[str] = ()) -> None:
    """Does what `quantize_fp16` does, but in bf16. `keep_float` is as in `Precision`."""
    quantize(program, Precision(bf16=True, keep_float=keep_float))


def quantize_int8(
    program: Program,
    target: object = None,
    calibration: Iterable[Sample] | None = None,
    *,
    percentile: float | None = None,
    keep_float: Sequence[str] = (),
) -> None:
    """Changes a program, in place, so that its dots and convolutions multiply in int8.

    `calibration`, `percentile` and `keep_float` are as in `Precision`, and `target` is as for
    `quantize`. With no samples, it calibrates on generated inputs and warns.
    """
    chosen = Precision(
        int8=True, calibration=calibration, percentile=percentile, keep_float=keep_float
    )
    quantize(program, chosen, target)


def quantize_fp8(
    program: Program,
    target: object = None,
    calibration: Iterable[Sample] | None = None,
    *,
    percentile: float | None = None,
    keep_float: Sequence[str] = (),
) -> None:
    """Does what `quantize_int8` does, but in 8-bit floats.

    The type is f8e4m3fn, or f8e4m3fnuz if the device of `target` multiplies that instead.
    `calibration`, `percentile` and `keep_float` are as in `Precision`.
    """
    chosen = Precision(
        fp8=True, calibration=calibration, percentile=percentile, keep_float=keep_float
    )
    quantize(program, chosen, target)


def quantize_int4_weights(
    program: Program,
    *,
    block_size: int = DEFAULT_BLOCK_SIZE,
    keep_float: Sequence[str] = (),
    calibration: Iterable[Sample] | None = None,
) -> None:
    """Changes a program, in place, to store the weights of dots and embeddings in 4 bits.

    `block_size`, `keep_float` and `calibration` are as in `Precision`. It needs no samples, but
    rounds better with some.
    """
    chosen = Precision(
        int4_weights=True, block_size=block_size, keep_float=keep_float, calibration=calibration
    )
    quantize(program, chosen)
