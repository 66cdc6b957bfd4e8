"""Source locations of ops and display names of values, for errors and reports."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast
from weakref import WeakKeyDictionary

from xdsl.dialects.builtin import (
    ArrayAttr,
    CallSiteLoc,
    DictionaryAttr,
    FileLineColLoc,
    FusedLoc,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
    UnregisteredOp,
)
from xdsl.ir import Attribute, BlockArgument, Operation, OpResult, SSAValue
from xdsl.traits import IsolatedFromAbove

from memplan.dialects.traversal import walk_ops
from memplan.errors import MemplanError
from memplan.plan import Layer

_LAYER = "memory.layer"
_ORDINALS = WeakKeyDictionary[Operation, str]()
_MAX_FUSED_LAYERS = 16
"""A residual sum is fused into every later layer, so the lists of fused layers need a limit."""


def find_file_location(location: Attribute) -> FileLineColLoc | None:
    """Returns the first file position nested in `location`, or None."""
    match location:
        case FileLineColLoc():
            return location
        case NameLoc():
            return find_file_location(location.location)
        case CallSiteLoc():
            return find_file_location(location.callee) or find_file_location(location.caller)
        case FusedLoc(locations=ArrayAttr() as children):
            return next(filter(None, map(find_file_location, children)), None)
    return None


def _find_node_name(location: Attribute) -> str | None:
    """Returns the name of the first model node nested in `location`, or None."""
    match location:
        case NameLoc() if location.desc.data.startswith("%"):  # the names of the op's results
            return _find_node_name(location.location)
        case NameLoc():
            return location.desc.data
        case CallSiteLoc():
            return _find_node_name(location.caller)
        case FusedLoc(locations=ArrayAttr() as children):
            return next(filter(None, map(_find_node_name, children)), None)
    return None


def format_location(op: Operation) -> str | None:
    """Returns `file:line:column` of `op`, or else of its nearest ancestor that has a location.

    An op of an imported model has no line, so its location is the name of its source node.
    """
    ancestor: Operation | None = op
    while ancestor is not None:
        if position := find_file_location(ancestor.location):
            return f"{position.filename.data}:{position.line.data}:{position.column.data}"
        if name := _find_node_name(ancestor.location):
            return name
        ancestor = ancestor.parent_op()
    return None


def format_value_name(value: SSAValue) -> str:
    """Returns the name of `value` in the source, or else a description of its definition."""
    # xDSL's name hints drop the numbers of `%12` and `%alloc_3`, so memplan's parser stores the
    # full names in locations.
    if isinstance(value, OpResult) and isinstance(location := value.op.location, NameLoc):
        names = location.desc.data.split(", ")
        if value.index < len(names) and names[value.index].startswith(f"%{value.name_hint}"):
            return names[value.index]
    if isinstance(value, OpResult) and (layer := get_layer(value.op)):
        return layer.tensor or f"a temporary of {layer.name}"
    if value.name_hint:
        return f"%{value.name_hint}"
    if isinstance(value, BlockArgument):
        return f"%arg{value.index}"
    if isinstance(value, OpResult):
        description = f"result {value.index}" if len(value.op.results) > 1 else "result"
        return f"{description} of {get_op_name(value.op)}{_format_ordinal(value.op)}"
    return "an erased value"


def get_op_name(op: Operation) -> str:
    """Returns the name of `op` as written in the source, even if it is unregistered."""
    return cast(UnregisteredOp, op).op_name.data if op.name == UnregisteredOp.name else op.name


def _format_ordinal(op: Operation) -> str:
    """Returns ` #n` if `op` is the nth of several ops with its name in its function, and otherwise
    an empty string. The ordinals of all those ops are cached together.
    """
    if op not in _ORDINALS:
        scope = op
        while (parent := scope.parent_op()) and not scope.has_trait(
            IsolatedFromAbove, value_if_unregistered=False
        ):
            scope = parent
        same_name = [other for other in walk_ops(scope) if get_op_name(other) == get_op_name(op)]
        _ORDINALS.update(
            {other: f" #{n}" * (len(same_name) > 1) for n, other in enumerate(same_name, 1)}
        )
    return _ORDINALS[op]


def create_layer_location(node_name: str, layer: Layer) -> FusedLoc:
    """Creates the location of an op that computes the model node `node_name`, with `layer` as its
    metadata.
    """
    return _create_fused_location([NameLoc(StringAttr(node_name), NoneAttr())], layer)


def _create_fused_location(locations: Iterable[Attribute], layer: Layer) -> FusedLoc:
    fields = {
        key: StringAttr(value) if isinstance(value, str) else ArrayAttr(map(StringAttr, value))
        for key, value in vars(layer).items()
        if value is not None
    }
    return FusedLoc(
        tuple(dict.fromkeys(locations)), DictionaryAttr({_LAYER: DictionaryAttr(fields)})
    )


def get_layer(op: Operation) -> Layer | None:
    """Returns the model layer that the location of `op` records, or None."""
    return _decode_layer(op.location)


def _decode_layer(location: Attribute) -> Layer | None:
    if type(location) is not FusedLoc:
        return None
    metadata = location.metadata
    fields = metadata.data.get(_LAYER) if isinstance(metadata, DictionaryAttr) else None
    if not isinstance(fields, DictionaryAttr):
        return None
    strings = {
        key: field.data for key, field in fields.data.items() if isinstance(field, StringAttr)
    }
    fused_names = fields.data.get("fused")
    fused = (
        tuple(str(name.data) for name in fused_names) if isinstance(fused_names, ArrayAttr) else ()
    )
    return Layer(strings.get("name", ""), strings.get("operator", ""), strings.get("tensor"), fused)


def merge_locations(main: Operation, other: Operation, result: Operation) -> LocationAttr:
    """Returns the location for an op that fuses `main` and `other`, and replaces `result`.

    The locations are merged only if all three ops record layers. Otherwise that of `result` is
    used.
    """
    main_layer, other_layer, result_layer = get_layer(main), get_layer(other), get_layer(result)
    if main_layer is None or other_layer is None or result_layer is None:
        return result.location
    names = dict.fromkeys((*main_layer.fused, other_layer.name, *other_layer.fused))
    fused = tuple(name for name in names if name != main_layer.name)
    locations = [child for op in (main, other) for child in _get_children(op.location)]
    return _create_fused_location(
        locations[:_MAX_FUSED_LAYERS],
        replace(main_layer, tensor=result_layer.tensor, fused=fused[:_MAX_FUSED_LAYERS]),
    )


class LocationMap(dict[LocationAttr, LocationAttr]):
    """Maps the locations of some ops to those of equivalent ops elsewhere.

    `old` and `new` are fused locations whose children correspond by position. Looking up a location
    that was fused from several mapped ones translates each of them.
    """

    def __init__(self, old: LocationAttr, new: LocationAttr) -> None:
        super().__init__(zip(_get_children(old), _get_children(new)))
        self._names: dict[str, str] = {}
        self._tensors: dict[str | None, str | None] = {}
        for old_child, new_child in list(self.items()):
            if (old_layer := _decode_layer(old_child)) and (new_layer := _decode_layer(new_child)):
                self.update(zip(_get_children(old_child), _get_children(new_child)))
                self._names[old_layer.name], self._tensors[old_layer.tensor] = (
                    new_layer.name,
                    new_layer.tensor,
                )

    def __missing__(self, location: LocationAttr) -> LocationAttr:
        if (layer := _decode_layer(location)) is None:
            return location
        name, *fused = (
            self._names.get(old_name, old_name) for old_name in (layer.name, *layer.fused)
        )
        layer = Layer(name, layer.operator, self._tensors.get(layer.tensor), tuple(fused))
        return self.setdefault(
            location, _create_fused_location(map(self.__getitem__, _get_children(location)), layer)
        )


def _get_children(location: Attribute) -> Iterable[Any]:
    """Returns the locations that a fused `location` combines. Any other location has none."""
    return cast(Any, location).locations if isinstance(location, FusedLoc) else ()


def create_error_at(op: Operation, message: str) -> MemplanError:
    """Returns a `MemplanError` with `message` and the location of `op`."""
    return MemplanError(message, format_location(op))


def inherit_location(new_op: Operation, old_op: Operation) -> None:
    """Copies the location of `old_op` to `new_op`, and to its nested ops that have none."""
    new_op.location = old_op.location
    for op in walk_ops(new_op) if new_op.regions else ():
        if type(op.location) is UnknownLoc:
            op.location = old_op.location
