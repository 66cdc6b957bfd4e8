"""Options that several op definitions share."""

from xdsl.irdl import AttrSizedOperandSegments

OPERAND_SEGMENTS_PROPERTY = AttrSizedOperandSegments()
"""Stores `operandSegmentSizes` as a property, as MLIR does."""
# xDSL 0.80 defaults to an attribute, and xDSL 0.82 deprecates the constructor's argument.
OPERAND_SEGMENTS_PROPERTY.as_property = True
