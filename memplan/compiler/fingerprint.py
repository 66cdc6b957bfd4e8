"""Serializes an xDSL module for the compile cache's key."""

import hashlib
from io import StringIO

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, DenseResourceAttr, ModuleOp
from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer

from memplan.dialects.arrays import attribute_to_array
from memplan.dialects.verification import verify


class _HashingPrinter(Printer):
    """Prints dense attributes as digests: their text is slow to print, and a resource prints only
    its name.
    """

    def print_attribute(self, attribute: Attribute) -> None:
        _require_library_class(type(attribute))
        if isinstance(attribute, DenseIntOrFPElementsAttr):
            data = attribute.data.data
        elif isinstance(attribute, DenseResourceAttr):
            data = attribute_to_array(attribute).tobytes()
        else:
            return super().print_attribute(attribute)
        self.print_string(f"{hashlib.sha256(data).hexdigest()} : ")
        self.print_attribute(attribute.type)

    def print_op(self, op: Operation) -> None:
        _require_library_class(type(op))
        self.print_string(f"{type(op).__module__} {type(op).__qualname__} ")
        super().print_op(op)


def _require_library_class(cls: type) -> None:
    """Raises `TypeError` if `cls` is user-defined: its traits and methods cannot be hashed."""
    if cls.__module__.partition(".")[0] not in ("xdsl", "memplan"):
        raise TypeError(f"cannot hash the class {cls.__qualname__}")


def compute_fingerprint(module: object) -> bytes:
    """Verifies `module`, and returns bytes that differ for any two modules that could compile
    differently.
    """
    if not isinstance(module, ModuleOp):
        raise TypeError
    verify(module)
    text = StringIO()
    _HashingPrinter(text, print_generic_format=True, print_debuginfo=True).print_op(module)
    return text.getvalue().encode(errors="surrogatepass")
