"""The `memplan` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from memplan.cli.exit_status import run_reporting_errors

# Each is a module of this package with `add_arguments(parser)` and `run(arguments)`.
COMMANDS = {
    "run": "compile a model and run it on arrays",
    "compile": "compile a model to a file that loads without the compiler",
    "report": "explain a model's memory plan, or a packed trace",
    "pack": "give offsets to the buffers of a CSV trace",
    "build": "compile a model to an object file and a C header",
}


def main(argv: Sequence[str] | None = None) -> int:
    command_line = list(sys.argv[1:] if argv is None else argv)
    # After each call into LLVM, the compiling thread waits this long for the GIL. The command owns
    # its process, so it may shorten the interval, which a library call must not.
    sys.setswitchinterval(1e-4)
    return run_reporting_errors(lambda: _run_command(command_line))


def _run_command(command_line: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="memplan", description="Plan and run models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, since `pack` must work without xDSL.
        if command_line[:1] == [name]:
            module = import_module(f"memplan.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(command_line)
    arguments.run(arguments)
