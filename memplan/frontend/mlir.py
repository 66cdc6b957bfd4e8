"""Reading MLIR text."""

from collections.abc import Sequence
from io import BytesIO, TextIOWrapper

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Region, SSAValue
from xdsl.parser import Parser

from memplan.dialects.portable import make_portable
from memplan.dialects.registration import load_definitions
from memplan.dialects.standard.parser import ModuleParser
from memplan.dialects.verification import verify
from memplan.errors import MemplanError
from memplan.file_formats import check_format
from memplan.frontend.model import Model
from memplan.frontend.source_file import ModelSource


def create_context(allow_unregistered: bool = False) -> Context:
    """Returns a context with all of xDSL's dialects and memplan's definitions."""
    context = Context(allow_unregistered)
    for name, factory in get_all_dialects().items():
        context.register_dialect(name, factory)
    load_definitions(context)
    return context


def parse(text: str, name: str = "<string>", context: Context | None = None) -> ModuleOp:
    """Parses and verifies MLIR `text`. `name` is the file name in locations and errors.

    Pass a `context` to parse custom dialects.
    """
    if not isinstance(text, str):
        raise MemplanError(f"expected MLIR text, but got {type(text).__name__}")
    module = ModuleParser(context or create_context(), text, name).read()
    verify(module)
    make_portable(module, keep_added_ops=True)  # for the caller's `module.verify()`
    return module


def decode_mlir_text(content: bytes, name: str) -> str:
    check_format(content, name, "MLIR text")
    try:
        return TextIOWrapper(BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        message = f"expected MLIR as UTF-8 text, but byte {error.start} is not UTF-8"
        raise MemplanError(message, name) from error


def read_mlir(source: ModelSource) -> Model:
    name = str(source.path)
    parser = _ArgumentNameParser(
        create_context(), decode_mlir_text(source.read_bytes(), name), name
    )
    verify(module := parser.read())
    argument_names = {
        op.sym_name.data: tuple(map(parser.get_argument_name, op.args))
        for op in module.ops
        if isinstance(op, FuncOp) and not op.is_declaration
    }
    return Model(module, argument_names=argument_names)


class _ArgumentNameParser(ModuleParser):
    """Keeps the full names of arguments. xDSL's name hint for `%weight_1` is `weight`."""

    def __init__(self, context: Context, text: str, name: str) -> None:
        super().__init__(context, text, name)
        self._argument_names: dict[SSAValue, str] = {}

    def parse_optional_region(
        self, arguments: Sequence[Parser.Argument] | None = None
    ) -> Region | None:
        region = super().parse_optional_region(arguments)
        if region is not None and arguments:
            names = (argument.name.text.removeprefix("%") for argument in arguments)
            self._argument_names.update(zip(region.blocks[0].args, names))
        return region

    def get_argument_name(self, argument: SSAValue) -> str:
        return self._argument_names.get(argument) or argument.name_hint or ""
