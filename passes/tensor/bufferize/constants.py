"""The globals that hold constant tensors."""

from itertools import count

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, StringAttr, UnitAttr, i64
from xdsl.ir import Attribute, Operation

from memplan.analysis.symbols import get_symbol_table_op
from memplan.dialects.locations import inherit_location
from memplan.dialects.memory import DEFAULT_ALIGNMENT
from memplan.dialects.standard import memref
from memplan.passes.memref_types import to_identity_memref_type


class ConstantGlobals:
    """Creates one `memref.global` per distinct constant, before the first function that uses it."""

    def __init__(self) -> None:
        self._symbols: dict[tuple[Operation, Attribute], str] = {}
        self._used_names: dict[Operation, set[Attribute | None]] = {}
        self._suffixes = count()

    def get_or_create_symbol(self, constant: arith.ConstantOp) -> str:
        module = get_symbol_table_op(constant)
        if (module, constant.value) not in self._symbols:
            self._symbols[module, constant.value] = self._create_global(module, constant)
        return self._symbols[module, constant.value]

    def _create_global(self, module: Operation, constant: arith.ConstantOp) -> str:
        block = module.regions[0].block
        if module not in self._used_names:
            self._used_names[module] = {op.get_attr_or_prop("sym_name") for op in block.ops}
        names = (StringAttr(f"constant_{suffix}") for suffix in self._suffixes)
        name = next(name for name in names if name not in self._used_names[module])
        definition = memref.GlobalOp.create(
            properties={
                "sym_name": name,
                "sym_visibility": StringAttr("private"),
                "type": to_identity_memref_type(constant.result.type),
                "initial_value": constant.value,
                "constant": UnitAttr(),
                "alignment": IntegerAttr(DEFAULT_ALIGNMENT, i64),
            }
        )
        inherit_location(definition, constant)
        user = block.find_ancestor_op_in_block(constant)
        assert user is not None
        block.insert_op_before(definition, user)
        return name.data
