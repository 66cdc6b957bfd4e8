"""`memplan compile` writes a compiled file, which `memplan.load` and `memplan run` memory-map."""

from argparse import ArgumentParser, Namespace

from memplan.cli.options import add_compile_options, build_options, iter_input_files
from memplan.compiler import compile_with_options
from memplan.files import check_outputs, is_standard_output, write_stdout
from memplan.plan import find_largest_plan
from memplan.report.figures import format_bytes
from memplan.runtime import compiled_file


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .mlir, .onnx or .tflite file")
    parser.add_argument("-o", "--output", required=True, metavar="FILE")
    parser.add_argument("--executor", choices=("graph", "vm"), default="graph")
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the cache")
    add_compile_options(parser)


def run(arguments: Namespace) -> None:
    check_outputs([arguments.output], iter_input_files(arguments))
    options, cached = build_options(arguments), not arguments.no_cache
    compiled = compile_with_options(arguments.model, options, arguments.executor, None, cached)
    compiled_file.write(arguments.output, compiled)
    if not is_standard_output(arguments.output):
        arena = find_largest_plan([entry.plan for entry in compiled.entries]).arena_bytes
        write_stdout(f"wrote {arguments.output}; the arena is {format_bytes(arena)}\n")
