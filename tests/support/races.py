"""Detects DMA races between the iterations of an `scf.forall`, which `debug` runs in order."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from memplan.dialects.standard.memref_dma import has_strided_target
from memplan.runtime.debug.control import REGION_OPS
from memplan.runtime.debug.heap import Heap


def get_target_addresses(op, source, *operands):
    """The address of each element that a `memref.dma_start` writes."""
    target, *operands = operands[len(source.sizes) :]
    indices, (count, tag, *operands) = operands[: len(target.sizes)], operands[len(target.sizes) :]
    positions = np.arange(count)
    if count and (strides := operands[len(tag.sizes) :]) and has_strided_target(op):
        positions = positions // strides[1] * strides[0] + positions % strides[1]
    positions += sum(index * stride for index, stride in zip(indices, target.strides))
    start = target.storage.bytes.ctypes.data + target.start
    return (start + positions * target.dtype.itemsize).tolist()


@contextmanager
def forbid_dma_races():
    """Asserts that no two iterations of a loop on memrefs transfer to the same address."""
    run_forall, start_dma, addresses = REGION_OPS["scf.forall"], Heap._start_dma, []

    def record_dma(heap, op, *operands):
        addresses.extend(get_target_addresses(op, *operands))
        return start_dma(heap, op, *operands)

    def check_forall(op, *operands):
        steps, results, written = run_forall(op, *operands), None, set()
        while True:
            try:
                iteration = steps.send(results)
            except StopIteration as stop:
                return stop.value
            first = len(addresses)
            results = yield iteration
            assert written.isdisjoint(addresses[first:]), "two iterations write one address"
            written.update(addresses[first:])

    with (
        patch.dict(REGION_OPS, {"scf.forall": check_forall}),
        patch.object(Heap, "_start_dma", record_dma),
    ):
        yield
