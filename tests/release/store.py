"""Generated this directory's files from `sources/`, with release ebf26e1 installed.

They represent files that users have kept, so never edit them or regenerate them with later code.
`interface_added.txt` and the compiled files are from the release after that one.
"""

import enum
import inspect
import os
import shutil
from argparse import ArgumentParser
from importlib import import_module
from pathlib import Path

import memplan
from memplan.cli import opt, opt_tool
from memplan.cli.main import COMMANDS, main

MODULES = ["memplan", *(f"memplan.{name}" for name in ("dialects", "hooks", "packing", "passes"))]
SPACES = 'spaces="L1 base=0x8000 capacity=32 spill=L2"'
PLANNERS = {
    "layer": "simplify-sizes,simplify,fuse,choose-layouts,fold-constants,bufferize,in-place,order,"
    "stream{memory_limit=65536},results-to-arguments{public=true},static-plan-memory",
    "control": "static-plan-memory",
    "calls": "static-plan-memory",
    "views": f"static-plan-memory{{{SPACES}}}",
    "foreign": 'static-plan-memory{unknown-ops-borrow=true spaces="L1 base=0x8000"}',
}
KILL = "lower-alloc-tensor,kill-after-last-use"
LOWER = f"{KILL},convert-memory-to-memref"
OTHERS = {
    "control.pooled": f"static-plan-memory{{strategy=pool}},{KILL}",
    "control.counted": LOWER,
    "control.global": f"static-plan-memory,{LOWER}{{arena=global markers=true}}",
    "control.argument": f"static-plan-memory,{LOWER}{{arena=argument}}",
    "foreign.address": f"{PLANNERS['foreign']},{LOWER}{{arena=address}}",
    "layer.pipeline": "memplan-pipeline",
}


def store_ir():
    pipelines = dict(OTHERS)
    for name, planner in PLANNERS.items():
        pipelines[f"{name}.planned"] = planner
        pipelines[f"{name}.killed"] = f"{planner},{KILL}"
        pipelines[f"{name}.lowered"] = f"{planner},{LOWER}"
    for name, pipeline in pipelines.items():
        arguments = [
            f"sources/{name.split('.')[0]}.mlir",
            "--allow-unregistered-dialect",
            "-p",
            pipeline,
        ]
        assert opt.main([*arguments, "-o", f"ir/{name}.mlir"]) == 0
        if name.endswith((".killed", ".lowered")):
            assert (
                opt.main([*arguments, "--print-op-generic", "-o", f"ir/{name}.generic.mlir"]) == 0
            )


def store_outputs(output_directory):
    """Writes the output files of the commands. The working directory must be this script's."""
    cpu = "--target=x86_64-linux-gnu", "--cpu=x86-64-v3"
    for arguments in (
        ["pack", "sources/trace.csv", "-o", f"{output_directory}/packed.csv"],
        ["report", "packed.csv", "-o", f"{output_directory}/packed.json"],
        ["report", "ir/calls.killed.mlir", *cpu, "-o", f"{output_directory}/calls.json"],
        ["report", "ir/views.killed.mlir", *cpu, "-o", f"{output_directory}/views.json"],
        ["build", "sources/layer.mlir", *cpu, "-o", str(output_directory)],
    ):
        assert main(arguments) == 0


def describe_public_name(name, value):
    """Yields `name`, then the enum members or the parameters of its `value`."""
    yield name
    if isinstance(value, enum.EnumType):
        yield from (f"{name}.{member}" for member in value.__members__)
    elif inspect.isfunction(value) or inspect.isclass(value):
        parameters = inspect.signature(value).parameters.values()
        required = [param.name for param in parameters if param.default is param.empty]
        yield f"{name} needs ({', '.join(required)})"
        for index, param in enumerate(parameters):
            default = "" if param.default is param.empty else f"={param.default!r}"
            yield f"{name} takes {param.name}{default}"
            if param.kind is not param.KEYWORD_ONLY:
                yield f"{name} takes {param.name} at {index}"


def describe_command(name, parser):
    """Yields the required arguments and the flags that `parser` accepts for the command `name`."""
    required = [action.dest for action in parser._actions if action.required]
    yield f"{name} needs ({', '.join(required)})"
    for action in parser._actions:
        for flag in action.option_strings:
            yield f"{name} {flag}" + ("" if action.nargs == 0 else f" VALUE={action.default}")


def describe_interface():
    """Yields the installed memplan's public interface, as lines that additions leave unchanged."""
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from describe_public_name(f"{module.__name__}.{name}", getattr(module, name))
    for name, load in memplan.passes.ALL_PASSES.items():
        yield f"pass {name} is {load().__name__}"
    for name in COMMANDS:
        import_module(f"memplan.cli.{name}").add_arguments(parser := ArgumentParser())
        yield from describe_command(f"memplan {name}", parser)
    opt_tool.MemplanOpt(args=[]).register_all_arguments(parser := ArgumentParser())
    yield from describe_command("memplan-opt", parser)


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    shutil.rmtree("ir", ignore_errors=True)
    os.mkdir("ir")
    store_ir()
    store_outputs(Path())
    os.remove("net.o")
    Path("interface.txt").write_text("".join(f"{line}\n" for line in describe_interface()))
