"""`memplan report` explains the memory use of a model or a packed trace."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from memplan.cli.options import (
    add_compile_options,
    add_firmware_options,
    build_options,
    iter_input_files,
    reject_compile_options,
)
from memplan.errors import MemplanError
from memplan.files import (
    check_outputs,
    is_standard_output,
    is_stream,
    write_atomically,
    write_stdout,
)
from memplan.plan import Plan, find_largest_plan
from memplan.report.page import render_html
from memplan.report.picture import render_svg
from memplan.report.text import render_json, render_text
from memplan.report.traces import read_trace_as_plan
from memplan.runtime import compiled_file


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        type=Path,
        metavar="MODEL",
        help=".mlir, .onnx, .tflite, a compiled file or a packed .csv",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in the place of text")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="also write a page (.html), the picture (.svg) or the data (.json)",
    )
    parser.add_argument(
        "--tradeoff", action="store_true", help="also plot what each --memory-limit costs in time"
    )
    add_firmware_options(parser)
    add_compile_options(parser)


def run(arguments: Namespace) -> None:
    model, output = arguments.model, arguments.output
    check_outputs([] if output is None else [output], iter_input_files(arguments))
    renderers = {
        ".html": lambda plan: render_html(plan, model.name),
        ".svg": render_svg,
        ".json": render_json,
    }
    render_for_stdout = render_json if arguments.json else render_text
    render_for_file = renderers.get(Path(output or "").suffix.lower(), render_for_stdout)
    if output and Path(output).suffix.lower() not in renderers and not is_stream(output):
        raise MemplanError(f"expected a name that ends in one of {', '.join(renderers)}", output)
    is_trace = model.suffix.lower() in (".csv", ".tsv")
    if is_trace and arguments.tradeoff:
        raise MemplanError(
            "expected a model for --tradeoff: a trace has no time to trade", str(model)
        )
    if compiled_file.is_compiled_file(model):
        plan = _read_compiled_plan(arguments)
    else:
        plan = read_trace_as_plan(model) if is_trace else _plan_model(arguments)
    if output:
        write_atomically(output, render_for_file(plan).encode())
    if not (output and is_standard_output(output)):
        write_stdout(render_for_stdout(plan))


def _read_compiled_plan(arguments: Namespace) -> Plan:
    """Returns the largest plan among the selected entries of the compiled file
    `arguments.model`.
    """
    reject_compile_options(arguments, "entries")
    plans = {
        entry.signature.name: entry.plan for entry in compiled_file.read(arguments.model).entries
    }
    for name in arguments.entries:
        if name not in plans:
            raise MemplanError(
                f"expected --entry among {', '.join(plans)}, got {name!r}", str(arguments.model)
            )
    return find_largest_plan([plans[name] for name in arguments.entries or plans])


def _plan_model(arguments: Namespace) -> Plan:
    """Plans each entry of the model, and returns the largest plan with the totals of all
    entries.
    """
    # Imported here, since a trace and a compiled file need neither xDSL nor llvmlite.
    from memplan.codegen.cross import normalize_triple
    from memplan.codegen.machine import resolve_target
    from memplan.compiler.binding import bind_entry_point, bind_entry_points
    from memplan.compiler.driver import enter_compilation
    from memplan.compiler.planning import compute_tradeoff, plan_module
    from memplan.compiler.totals import GlobalSizeTotals

    options, totals, plans = build_options(arguments), GlobalSizeTotals(), []
    triple = arguments.target and normalize_triple(arguments.target)
    target = resolve_target(options.cpu, triple, arguments.features)
    with enter_compilation() as report_progress:
        for bound in bind_entry_points(arguments.model, options):
            totals.add(
                planned := plan_module(bound, options, target, report_progress=report_progress)
            )
            plans.append(planned.plan)
        largest_plan = totals.apply_to_plan(find_largest_plan(plans))
        if arguments.tradeoff:
            report_progress("trying limits")
            bound = bind_entry_point(
                arguments.model, options.select_entry(largest_plan.entry, options.entries)
            )
            largest_plan = replace(largest_plan, tradeoff=compute_tradeoff(bound, options, target))
    return largest_plan
