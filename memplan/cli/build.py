"""`memplan build` compiles a model to an object file and a C header."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path

from memplan.cli.options import (
    add_compile_options,
    add_firmware_options,
    build_options,
    iter_input_files,
)
from memplan.compiler.c.interface import require_identifier
from memplan.compiler.c.library import build_library
from memplan.files import (
    check_outputs,
    create_output_directory,
    write_files_atomically,
    write_stdout,
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an .mlir, .onnx or .tflite file")
    parser.add_argument("--name", default="net", help="of the files and C symbols (default: net)")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path(), metavar="DIR", help="for NAME.o and NAME.h"
    )
    add_firmware_options(parser)
    add_compile_options(parser)


def run(arguments: Namespace) -> None:
    require_identifier(arguments.name, "--name")
    object_path, header_path = (
        arguments.output / f"{arguments.name}{suffix}" for suffix in (".o", ".h")
    )
    with create_output_directory(arguments.output):
        check_outputs([object_path, header_path], iter_input_files(arguments))
        options = build_options(arguments)
        library = build_library(
            arguments.model, options, arguments.name, arguments.target, arguments.features
        )
        write_files_atomically({object_path: library.code, header_path: library.header.encode()})
    write_stdout(
        f"wrote {object_path} and {header_path}; the arena is {library.ram['arena']} bytes\n"
    )
    write_stdout(
        _format_memory_usage("RAM", library.ram) + _format_memory_usage("Flash", library.flash)
    )


def _format_memory_usage(memory_name: str, section_sizes: Mapping[str, int | None]) -> str:
    """Returns a line with the total and the nonzero entries of `section_sizes`, where None is
    unbounded.
    """
    entries = (
        f"{name} {'unbounded' if size is None else f'{size:,}'}"
        for name, size in section_sizes.items()
        if size != 0
    )
    total = (
        "at least " * (None in section_sizes.values())
        + f"{sum(filter(None, section_sizes.values())):,}"
    )
    return f"{memory_name}: {total} bytes ({', '.join(entries)})\n"
