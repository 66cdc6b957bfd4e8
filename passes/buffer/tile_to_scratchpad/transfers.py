"""Emits the DMA transfers between a buffer and its tile, which is contiguous in the scratchpad."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import memref, scf
from xdsl.dialects.builtin import IndexType, NoneAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from memplan.analysis.sizes.polynomial import Size
from memplan.dialects.standard.memref_dma import MemRefAccess, create_dma_start
from memplan.dialects.standard.scf import ForOp
from memplan.passes.nest_rewriter import NestRewriter


@contextmanager
def enter_op_body(rewriter: NestRewriter, op: Operation) -> Generator[None]:
    """Inserts `op`, and moves the insertion point before the terminator of its first region until
    the context exits.
    """
    insertion_op, terminator = rewriter.current_op, rewriter.insert(op).regions[0].block.last_op
    assert terminator is not None
    rewriter.visit(terminator, origin=rewriter.origin)
    yield
    rewriter.visit(insertion_op, origin=rewriter.origin)


@contextmanager
def emit_counted_loop(rewriter: NestRewriter, count: Size | int) -> Generator[Size]:
    """Emits a loop of `count` iterations, enters its body and yields its induction variable."""
    body = Block([scf.YieldOp()], arg_types=[IndexType()])
    start, stop, step = map(rewriter.materialize_index, (0, count, 1))
    with enter_op_body(rewriter, ForOp(start, stop, step, [], Region(body))):
        yield rewriter.sizes.infer_value(body.args[0])


@dataclass(frozen=True)
class Transfer:
    """A DMA transfer of one tile. `dma_start` has one stride level, so further axes need loops.

    `local` is the tile in the scratchpad, and `origin` its offset in the buffer `host`. The emitted
    ops inherit the source location of `origin_op`.

    No start or wait is conditional, so that the checkers can pair them. A transfer with
    `is_enabled` equal to 0 moves no elements.
    """

    host: SSAValue
    local: SSAValue
    origin: Sequence[Size]
    shape: Sequence[Size]
    max_shape: Sequence[int]
    is_load: bool
    is_enabled: Size
    origin_op: Operation

    def start(self, rewriter: NestRewriter, tag: MemRefAccess) -> None:
        def emit(offsets: list[Size], count: Size, strides: tuple[Size, ...]) -> None:
            host = (
                self.host,
                [rewriter.materialize_index(a + b) for a, b in zip(self.origin, offsets)],
            )
            local = self.local, list(map(rewriter.materialize_index, offsets))
            endpoints = (host, local) if self.is_load else (local, host)
            count_and_strides = list(map(rewriter.materialize_index, (count, *strides)))
            rewriter.insert(create_dma_start(*endpoints, tag, count_and_strides, not self.is_load))

        self._emit_chunks(rewriter, emit)

    def wait(self, rewriter: NestRewriter, tag: MemRefAccess) -> None:
        def emit(offsets: list[Size], count: Size, strides: tuple[Size, ...]) -> None:
            rewriter.insert(memref.DmaWaitOp.get(*tag, rewriter.materialize_index(count)))

        self._emit_chunks(rewriter, emit)

    def _emit_chunks(self, rewriter: NestRewriter, emit: Callable[..., None]) -> None:
        """Splits the transfer into chunks with one stride level, and emits the loops over them.

        Calls `emit(offsets, element_count, strides)` in the innermost loop. `strides` is empty for
        a contiguous chunk, and otherwise has the stride and the elements per stride.
        """
        rewriter.origin = self.origin_op
        strides, contiguous_length, rows = (
            self._compute_host_strides(rewriter),
            Size.from_value(1),
            Size.from_value(1),
        )
        axes = [axis for axis, length in enumerate(self.max_shape) if length > 1]
        nonempty_factor = Size.from_product(
            size for axis, size in enumerate(self.shape) if axis not in axes
        )
        while axes and strides[axes[-1]] == contiguous_length:
            contiguous_length *= self.shape[axes.pop()]
        dma_strides = (strides[axes[-1]], contiguous_length) if axes else ()
        while axes and dma_strides and strides[axes[-1]] == dma_strides[0] * rows:
            rows *= self.shape[axes.pop()]
        offsets, algebra = [Size.from_value(0)] * len(self.shape), rewriter.sizes.algebra

        def emit_loops(axes: list[int], count: Size) -> None:
            if not axes:
                return emit(offsets, count, dma_strides)
            with emit_counted_loop(rewriter, self.max_shape[axes[0]]) as offsets[axes[0]]:
                emit_loops(
                    axes[1:], count * algebra.make_less(offsets[axes[0]], self.shape[axes[0]])
                )
            return None

        emit_loops(axes, contiguous_length * rows * nonempty_factor * self.is_enabled)

    def _compute_host_strides(self, rewriter: NestRewriter) -> list[Size]:
        memref_type: Any = self.host.type
        if isinstance(memref_type.layout, NoneAttr):
            shape = rewriter.sizes.infer_shape(self.host)
            return [Size.from_product(shape[axis + 1 :]) for axis in range(len(shape))]
        static_strides = memref_type.get_strides()
        stride_values = (
            rewriter.insert(memref.ExtractStridedMetaDataOp(self.host)).strides
            if None in static_strides
            else static_strides
        )
        return [
            rewriter.sizes.make_opaque(v) if n is None else Size.from_value(n)
            for n, v in zip(static_strides, stride_values)
        ]
