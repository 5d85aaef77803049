"""Loads, stores and atomics. Each is a kind of access, joined to a way of finding its addresses.

A `locate(waves, lanes, size)` gives the memory's items of that size, and an index into them for
each lane that is on.
"""

from dataclasses import replace
from operator import add, and_, or_, sub, xor

import numpy as np

from tests.amd import Fault
from tests.amd.decoding import Operand
from tests.amd.registers import dtype_of, read_words, reader, write_words, writer
from tests.amd.table import builder

_CACHE_POLICIES = ("glc", "slc", "dlc", "sc0", "sc1", "nt", "th", "scope")
_OLD_NAMES = {"byte": "u8", "ubyte": "u8", "sbyte": "i8", "short": "u16", "ushort": "u16"}
_OLD_NAMES |= {"sshort": "i16", "dword": "b32"} | {
    f"dwordx{n}": f"b{32 * n}" for n in (2, 3, 4, 8, 16)
}
_ATOMICS = {
    "add": add,
    "sub": sub,
    "and": and_,
    "or": or_,
    "xor": xor,
    "min": np.fmin,
    "max": np.fmax,
}
_ATOMICS |= {"swap": lambda old, new: new, "pk_add": add}


def _element(name):
    """The type, the bytes and the half of a register that a name such as `ushort_d16_hi` gives."""
    words = name.split("_")
    part = "h" if "hi" in words else "l" if "d16" in words else ""
    [kind] = (_OLD_NAMES.get(word, word) for word in words if word not in ("d16", "hi"))
    return kind, int(kind[1:]) // 8, part


def _on(values, lanes):
    return np.broadcast_to(values, lanes.shape)[lanes]


def _fetch(waves, locate, lanes, size):
    """The bytes of each lane, which are zero where it is off."""
    items, index = locate(waves, lanes, size)
    if len(index) == lanes.size:
        return items[index].reshape(lanes.shape)
    found = np.zeros(lanes.shape, items.dtype)
    found[lanes] = items[index]
    return found


def _load(register, name, locate, in_range=None):
    kind, size, part = _element(name)
    write = size < 4 and writer(replace(register, part=part), "b32")

    def run(waves):
        lanes = waves.lanes & in_range(waves, size) if in_range else waves.lanes
        found = _fetch(waves, locate, lanes, size)
        if write:
            write(waves, found.view(dtype_of(kind)), waves.where)
        else:
            write_words(
                waves, register, found[..., None].view("u4").transpose(2, 0, 1), waves.where
            )

    return run


def _store(register, name, locate, in_range=None):
    _, size, part = _element(name)
    start = 2 * (part == "h")

    def run(waves):
        lanes = waves.lanes & in_range(waves, size) if in_range else waves.lanes
        items, index = locate(waves, lanes, size)
        data = read_words(waves, register).view(np.uint8)[..., start : start + size]
        items[index] = data.view(items.dtype)[..., 0][lanes]

    return run


def _atomic(result, data, name, locate, in_range=None):
    """Lanes that share an address take turns. A comparing swap has the new value, then the old."""
    name = name.replace("_x2", "_b64")
    name, _, kind = name.rpartition("_") if name[-1].isdigit() else (name, "", "b32")
    if name in ("smin", "smax", "umin", "umax"):
        name, kind = name[1:], name[0].replace("s", "i") + kind[1:]
    if name != "cmpswap" and (name not in _ATOMICS or kind == "bf16"):
        raise Fault("the emulator does not know this atomic")
    compute = _ATOMICS.get(name) or (lambda old, x: np.where(old == x[:, 1:], x[:, :1], old))
    dtype = dtype_of(kind)
    size = max(dtype.itemsize, 4)

    def run(waves):
        lanes = waves.lanes & in_range(waves, size) if in_range else waves.lanes
        items, index = locate(waves, lanes, size)
        values = np.concatenate([read_words(waves, x) for x in data], axis=2)[lanes].view(dtype)
        before, order = np.zeros(len(index), items.dtype), np.argsort(index, kind="stable")
        turns = np.arange(len(index)) - index[order].searchsorted(index[order])
        for turn in range(turns.max(initial=-1) + 1):
            chosen = order[turns == turn]
            before[chosen] = old = items[index[chosen]]
            new = compute(old[:, None].view(dtype), values[chosen])
            items[index[chosen]] = new.view(items.dtype)[:, 0]
        if result:
            words = np.zeros((*lanes.shape, size // 4), np.uint32)
            words[lanes] = before[:, None].view(np.uint32)
            write_words(
                waves, replace(result, count=size // 4), words.transpose(2, 0, 1), waves.where
            )

    return run


def _offset(instruction):
    for name in _CACHE_POLICIES:
        instruction.modifiers.pop(name, None)
    return instruction.modifiers.pop("offset", 0)


def _sum(operands, offset):
    """Pairs of registers are addresses, and single ones are unsigned offsets."""
    reads = [reader(x, "i64" if x.count == 2 else "u32") for x in operands if x.file != "null"]
    return lambda waves: sum((read(waves) for read in reads), np.full((1, 1), offset))


def _in_arena(address, slack=0):
    return lambda waves, lanes, size: (
        waves.arena.items(size),
        waves.arena.offsets(_on(address(waves), lanes), size, slack),
    )


def _in_lds(register, offset):
    address = _sum([register], offset)

    def locate(waves, lanes, size):
        owners, addresses = _on(waves.workgroup, lanes), _on(address(waves) & 0xFFFFFFFF, lanes)
        return waves.lds.items(size), waves.lds.offsets(owners, addresses, size)

    return locate


def _in_scratch(address):
    def locate(waves, lanes, size):
        owners, addresses = np.flatnonzero(lanes), _on(address(waves) & 0xFFFFFFFF, lanes)
        return waves.scratch.items(size), waves.scratch.offsets(owners, addresses, size)

    return locate


@builder(r"s_load_(\w+)")
def _scalar_load(instruction, name):
    """It ignores an address's lowest bits, and LLVM uses it for the last bytes of an allocation."""
    (kind, size, _), (register, base, step) = _element(name), instruction.operands
    offset = _offset(instruction) + step.number
    address = _sum([base, step] if step.file == "s" else [base], offset)
    locate = _in_arena(lambda waves: address(waves) & -min(size, 4), slack=min(size, 4) - 1)

    def run(waves):
        found = _fetch(waves, locate, waves.active, size)[..., None]
        words = found.view(dtype_of(kind)).astype("u4") if size < 4 else found.view("u4")
        write_words(waves, register, words.transpose(2, 0, 1))

    return run


@builder(r"(global|flat|scratch)_(load|store|atomic)_(\w+)")
def _flat(instruction, space, access, name):
    operands = instruction.operands + [Operand("null")] * (space == "flat")
    result = operands.pop(0) if access == "load" or len(operands) == 4 else None
    address = _sum([operands[0], operands[-1]], _offset(instruction))
    locate = _in_scratch(address) if space == "scratch" else _in_arena(address)
    if access == "atomic":
        return _atomic(result, operands[1:2], name, locate)
    return _load(result, name, locate) if result else _store(operands[1], name, locate)


@builder(r"buffer_(load|store|atomic)_(\w+)")
def _buffer(instruction, access, name):
    """Past the end that the descriptor gives, each word reads as zero and is not written."""
    register, vector, descriptor, scalar = instruction.operands
    modifiers = instruction.modifiers
    returns = "glc" in modifiers or "sc0" in modifiers or "RETURN" in modifiers.get("th", "")
    modifiers.pop("offen", None)
    offset = _sum([vector, scalar], _offset(instruction))
    base = reader(replace(descriptor, count=2), "i64")

    def addressing(skipped):
        def start(waves):
            return offset(waves) + skipped & 0xFFFFFFFF

        def in_range(waves, size):
            return start(waves) + size <= waves.s[descriptor.first + 2]

        return _in_arena(lambda waves: (base(waves) & 2**48 - 1) + start(waves)), in_range

    if access == "atomic":
        return _atomic(register if returns else None, [register], name, *addressing(0))
    make, (_, in_range) = _load if access == "load" else _store, addressing(0)
    whole = make(register, name, *addressing(0))
    if register.count == 1:
        return whole

    def run(waves):
        if (in_range(waves, 4 * register.count) | ~in_range(waves, 4)).all():
            return whole(waves)
        # The word that may overwrite the offset's register goes last.
        for word in sorted(range(register.count), key=lambda i: register.first + i == vector.first):
            one = replace(register, first=register.first + word, count=1)
            make(one, "b32", *addressing(4 * word))(waves)
        return None

    return run


@builder(r"ds_(read|load|write|store)(?:2|_2addr)(st64|_stride64)?_(b32|b64)")
def _lds_pair(instruction, access, is_strided, name):
    size = _element(name)[1]
    unit = size * (64 if is_strided else 1)
    offsets = [unit * instruction.modifiers.pop(f"offset{i}", 0) for i in range(2)]
    if access in ("write", "store"):
        address, *data = instruction.operands
        steps = [_store(x, name, _in_lds(address, at)) for x, at in zip(data, offsets, strict=True)]
        return lambda waves: steps[0](waves) or steps[1](waves)
    result, address = instruction.operands
    places = [_in_lds(address, offset) for offset in offsets]

    def run(waves):
        found = np.stack([_fetch(waves, place, waves.lanes, size) for place in places], axis=-1)
        write_words(waves, result, found.view("u4").transpose(2, 0, 1), waves.where)

    return run


@builder(r"ds_(read|load|write|store)_([biu]\d+(?:_d16)?(?:_hi)?)")
def _lds(instruction, access, name):
    first, second = instruction.operands
    if access in ("write", "store"):
        return _store(second, name, _in_lds(first, _offset(instruction)))
    return _load(first, name, _in_lds(second, _offset(instruction)))


@builder(r"ds_(add|sub|and|or|xor|min|max|pk_add|cmpst|cmpstore)(_rtn)?_([biuf]\d+)")
def _lds_atomic(instruction, name, returns, kind):
    result, address, *data = [None] * (not returns) + instruction.operands
    data = data[::-1] if name == "cmpst" else data
    name = "cmpswap" if name.startswith("cmp") else name
    return _atomic(result, data, f"{name}_{kind}", _in_lds(address, _offset(instruction)))
