"""`memplan pack` assigns offsets to the buffers of a CSV trace, without xDSL or llvmlite."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from memplan.errors import MemplanError
from memplan.files import check_outputs, is_standard_output, write_atomically, write_stdout
from memplan.packing import Packing, pack
from memplan.packing.trace import read_trace


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("trace", nargs="?", type=Path, help="a CSV file of id,lower,upper,size")
    source.add_argument("--input", type=Path, help="the same, as MiniMalloc names it")
    parser.add_argument("-o", "--output", help="the packed CSV (default: print it)")
    parser.add_argument("--capacity", type=int, metavar="BYTES", help="fit in this, or fail")
    parser.add_argument("--base", type=int, default=0, metavar="ADDRESS", help="the lowest offset")
    parser.add_argument("--minimize", action="store_true", help="search for the least height")
    parser.add_argument(
        "--effort",
        type=float,
        default=1,
        help="scales the search's budget: 1 (default) is about half a minute, 0 is no search",
    )


def run(arguments: Namespace) -> None:
    source, output = arguments.trace or arguments.input, arguments.output
    check_outputs([] if output is None else [output], [source])
    trace = read_trace(source)
    with trace.locate_errors():
        packing = pack(
            trace.buffers,
            base=arguments.base,
            capacity=arguments.capacity,
            minimize=arguments.minimize,
            effort=arguments.effort,
        )
    if not packing.fits:
        raise MemplanError(_format_capacity_error(packing, arguments.capacity), str(trace.path))
    table = trace.with_offsets(packing.offsets)
    if output is None or is_standard_output(output):
        write_stdout(table)
        print(_format_summary(packing), file=sys.stderr)
    else:
        write_atomically(output, table)
        write_stdout(f"{_format_summary(packing)}\n")


def _format_capacity_error(packing: Packing, capacity: int) -> str:
    best = f"the best packing found takes {packing.height}"
    if packing.impossible:
        return f"cannot fit in {capacity} bytes: at least {packing.lower_bound} are needed; {best}"
    return (
        f"a packing in {capacity} bytes was not found within the budget, though one may exist "
        f"(raise --effort); {best}"
    )


def _format_summary(packing: Packing) -> str:
    prefix = f"{len(packing.offsets)} buffers in {packing.height} bytes"
    if packing.optimal:
        return f"{prefix}, which is optimal"
    excess = packing.height / packing.lower_bound - 1
    return f"{prefix}, {excess:.2%} above the lower bound of {packing.lower_bound}"
