"""The strides that `memref.extract_strided_metadata` reports, with upstream MLIR as reference."""

import numpy as np
import pytest
from support import upstream
from support.random_views import ViewWriter
from support.running import compile_text, every_executor

SOURCE = "memref<4x1x1x6xi32>"


def check_against_upstream(text, arguments, executors):
    expected = upstream.Program(text)(*arguments)
    for executor in executors:
        assert compile_text(text, executor)(*arguments) == expected, executor


def generate_query(parameters, body, view_type, rank):
    types = ", ".join(["index"] * (rank + 1))
    return f"""func.func @main({parameters}) -> ({types}) {{
      {body}
      %base, %offset, %sizes:{rank}, %strides:{rank} = memref.extract_strided_metadata %view
          : {view_type} -> memref<i32>, {types}{", index" * rank}
      return %offset, {", ".join(f"%strides#{axis}" for axis in range(rank))} : {types}
    }}"""


@pytest.mark.parametrize("seed", range(16))
def test_generated_views(seed):
    program = ViewWriter(seed).write_program()
    check_against_upstream(program.text, program.calls[0], ["graph", "debug"])


@pytest.mark.parametrize(
    ("sizes", "steps", "types", "operation"),
    [
        ("1, 1, 1, 2", "2, 3, 1, 1", ["1x2xi32, strided<[12, 1]>"], None),
        ("1, 1, 1, 2", "2, 3, 1, 1", ["1x2xi32, strided<[18, 1]>"], None),
        ("1, 1, 1, 2", "%five, 1, 1, 1", ["1x2xi32, strided<[?, 1]>"], None),
        ("1, 1, 1, 6", "%five, 1, 1, 1", ["1x6xi32, strided<[?, 1]>", "1x6xi32"], "cast"),
        (
            "1, 1, 1, 1",
            "2, 1, 1, 5",
            ["1x1xi32, strided<[12, 5]>", "1xi32, strided<[12]>"],
            "collapse_shape",
        ),
        (
            "%one, 1, 1, 1",
            "1, 1, 1, 2",
            ["?x1xi32, strided<[6, 2]>", "?xi32, strided<[6]>"],
            "collapse_shape",
        ),
        (
            "%one, 1, 1, %one",
            "1, 1, 1, 2",
            ["?x?xi32, strided<[6, 2]>", "?xi32, strided<[?]>"],
            "collapse_shape",
        ),
    ],
)
def test_strides_of_unit_dimensions(sizes, steps, types, operation):
    first, last = f"memref<{types[0]}>", f"memref<{types[-1]}>"
    body = f"%slice = memref.subview %x[0, 0, 0, 0] [{sizes}] [{steps}] : {SOURCE} to {first}\n"
    if operation == "collapse_shape":
        body += f"%view = memref.collapse_shape %slice [[0, 1]] : {first} into {last}"
    else:
        body += f"%view = memref.cast %slice : {first} to {last}"
    parameters = f"%x: {SOURCE}, %one: index, %five: index"
    text = generate_query(parameters, body, last, types[-1].count("x"))
    check_against_upstream(text, [np.zeros((4, 1, 1, 6), np.int32), 1, 5], ["graph", "debug"])


@every_executor
@pytest.mark.parametrize("offset", [0, 3])
def test_an_argument_has_the_layout_of_its_type(executor, offset):
    view_type = f"memref<1x4xi32, strided<[9, 1], offset: {offset}>>"
    text = generate_query(f"%view: {view_type}", "", view_type, 2)
    assert compile_text(text, executor)(np.zeros((1, 4), np.int32)) == (offset, 9, 1)
