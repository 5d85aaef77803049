"""Sorting tiles on a GPU: each thread orders a few records, and they merge in workgroup memory."""

from __future__ import annotations

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import highest
from dotfuse.lowering.kernels.cpu.scratch import assume_within
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, guards
from dotfuse.lowering.kernels.maps import workgroup_threads
from dotfuse.lowering.kernels.sorting.records import (
    Format,
    Merge,
    Reader,
    Record,
    Writer,
    pick,
    sorted_in_registers,
)
from dotfuse.lowering.number import Number
from dotfuse.lowering.ordering import Runs

_RECORDS_PER_THREAD = 7
"""Odd, so that the threads' shares start in different banks of workgroup memory."""


def longest_tile(device: Device, form: Format) -> int:
    return workgroup_threads(device) * _most_per_thread(device, form)


def _most_per_thread(device: Device, form: Format) -> int:
    return min(
        _RECORDS_PER_THREAD, device.workgroup_memory // (workgroup_threads(device) * form.size)
    )


def sort_tiles(
    elements: Elements, form: Format, rows: int, tiles: Runs, kept: int, read: Reader, write: Writer
) -> None:
    """Writes the first `kept` of each tile, in order. Short tiles share a workgroup."""
    kernel, output = elements.kernel, tiles.keeping(kept)
    threads = workgroup_threads(kernel.device)
    rounds = ((tiles.width - 1) // _most_per_thread(kernel.device, form)).bit_length()
    sharing, total = 1 << rounds, rows * tiles.count
    share, slots = -(-tiles.width // sharing), threads // sharing
    workgroup, thread = kernel.launch(-(-total // slots), threads)
    slot, member = divmod(thread, sharing)
    number = workgroup * slots + slot
    row, tile = divmod(number.confined(total), tiles.count)
    memory = form.local(kernel, threads * share)

    def load(offset: Index) -> Record:
        column = tile * tiles.width + offset
        record = read(elements, row, column.confined(tiles.length))
        inside = guards(offset, tiles.width) + guards(column, tiles.length)
        return pick(Number(kernel.holds(inside)), record, form.padding()) if inside else record

    def publish(records: list[Record]) -> None:
        for step, record in enumerate(records):
            memory[thread * share + step] = record
        kernel.barrier()

    def merge_pairs(level: Number, _: list[Number]) -> list[Number]:
        own, half = kernel.numeric(thread), level.like(1) << level
        first, width = own & 0 - half * 2, half * share
        merge = Merge(memory, first * share, first * share + width, first * share + width * 2)
        state, merged = merge.at_rank((own - first) * share, level + share.bit_length()), []
        for _step in range(share):
            record, state = merge.take(state)
            merged.append(record)
        kernel.barrier()
        publish(merged)
        return []

    publish(sorted_in_registers([load(member + step * sharing) for step in range(share)]))
    kernel.between(kernel.numeric(0), kernel.numeric(rounds), merge_pairs)
    for step in range(-(-min(highest(output.width), tiles.width) // sharing)):
        rank = member + step * sharing
        column = tile * output.width + rank
        wanted = guards(number, total) + guards(rank, output.width) + guards(column, output.length)
        with kernel.when(wanted):
            record = memory[slot * sharing * share + rank]
            write(elements, row, assume_within(kernel, column, output.length), record)
