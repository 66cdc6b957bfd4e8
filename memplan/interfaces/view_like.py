"""Classifies view ops, whose result is all or part of their first operand, reindexed."""

from enum import Enum, auto
from typing import cast

from xdsl.dialects import memref, tensor
from xdsl.ir import Block, Operation

from memplan.interfaces.op_interface import OpInterface


class ViewKind(Enum):
    """How a view op maps its indices to those of its source."""

    CAST = auto()
    SLICE = auto()
    EXPAND = auto()
    COLLAPSE = auto()


RESHAPES = ViewKind.EXPAND, ViewKind.COLLAPSE

_VIEWS = OpInterface[ViewKind]()
_VIEWS.attach(tensor.CastOp, memref.CastOp)(ViewKind.CAST)
_VIEWS.attach(tensor.ExtractSliceOp, memref.SubviewOp)(ViewKind.SLICE)
_VIEWS.attach(tensor.ExpandShapeOp, memref.ExpandShapeOp)(ViewKind.EXPAND)
_VIEWS.attach(tensor.CollapseShapeOp, memref.CollapseShapeOp)(ViewKind.COLLAPSE)


def get_view_kind(owner: Operation | Block | None) -> ViewKind | None:
    return None if owner is None or type(owner) is Block else _VIEWS.lookup(cast(Operation, owner))
