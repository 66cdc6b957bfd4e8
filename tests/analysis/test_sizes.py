from itertools import product
from random import Random

import numpy as np
import pytest
from xdsl.builder import Builder
from xdsl.dialects.builtin import i64
from xdsl.rewriter import InsertPoint

import memplan
from memplan.analysis.sizes.inference import Sizes
from memplan.analysis.sizes.materialize import SizeWriter
from memplan.analysis.sizes.polynomial import Interval
from memplan.runtime.debug import interpret

CONSTANTS = "\n".join(f"%c{n} = arith.constant {n} : index" for n in (0, 1, 2, 3, 4, 8))


def format_ranged_argument(name, low, high, type="index"):
    return f"{name}: {type} {{memory.range = array<i64: {low}, {high}>}}"


def analyze_main(arguments, body, other_functions=""):
    """Returns a new size analysis and the SSA values of `@main`, keyed by name."""
    module = memplan.parse(
        f"func.func @main({arguments}) {{\n{CONSTANTS}\n{body}\nreturn }}\n{other_functions}"
    )
    main = module.body.block.first_op
    values = [a for block in main.walk_blocks() for a in block.args]
    values += [result for op in main.walk() for result in op.results]
    return Sizes(), {value.name_hint: value for value in values}


@pytest.mark.parametrize(
    ("arguments", "body", "bounds"),
    [
        (
            f"{format_ranged_argument('%n', 8, 20)}, {format_ranged_argument('%m', 3, 5)}",
            "%r = arith.subi %n, %m : index",
            (3, 17),
        ),
        (format_ranged_argument("%n", 2, 2**63 - 1), "%r = arith.maxsi %n, %c1 : index", (2, None)),
        (
            format_ranged_argument("%n", 0, 100, "i8"),
            "%s = arith.addi %n, %n : i8\n%r = arith.index_cast %s : i8 to index",
            (-128, 127),
        ),
        ("%n: i8", "%r = arith.index_castui %n : i8 to index", (0, 255)),
        ("%n: index", "%r = arith.remui %n, %c8 : index", (0, 7)),
        ("%n: index", "%r = arith.remsi %n, %c8 : index", (-7, 7)),
        (format_ranged_argument("%n", 0, 2**40), "%r = arith.muli %n, %n : index", (None, None)),
        (format_ranged_argument("%n", 1, 9), "scf.for %r = %c0 to %n step %c1 {}", (0, 8)),
        ("", "affine.for %r = 1 to 10 step 4 {}", (1, 9)),
        (
            "%n: index",
            """scf.for %i = %c0 to %n step %c4 {
              %r = affine.min affine_map<(i)[n] -> (4, n - i)>(%i)[%n] }""",
            (1, 4),
        ),
        (
            "%x: tensor<?xf32>",
            """%n = tensor.dim %x, %c0 : tensor<?xf32>
            scf.for %i = %c0 to %n step %c4 {
              %from = affine.max affine_map<(i) -> (i - 1, 0)>(%i)
              %to = affine.min affine_map<(i)[n] -> (i + 5, n)>(%i)[%n]
              %r = arith.subi %to, %from : index }""",
            (0, 6),
        ),
        (
            "%n: index",
            """%r = scf.for %i = %c0 to %n step %c1 iter_args(%k = %c2) -> index {
              %more = arith.addi %k, %c1 : index
              %next = arith.minui %more, %c8 : index
              scf.yield %next : index }""",
            (1, 8),
        ),
    ],
)
def test_bounds(arguments, body, bounds):
    sizes, values = analyze_main(arguments, body)
    assert sizes.compute_interval(sizes.infer_value(values["r"])) == Interval(*bounds)


def test_unknown_sizes_are_distinct_and_loaded_size_is_not_from_arguments():
    sizes, values = analyze_main(
        "%n: index, %m: index, %t: memref<1xindex>", "%k = memref.load %t[%c0] : memref<1xindex>"
    )
    n, m, k = (sizes.infer_value(values[name]) for name in "nmk")
    assert len({n, m, k}) == 3
    assert [sizes.is_argument_derived(size) for size in (n, m, k)] == [True, True, False]


def test_loop_carried_shape_is_known_only_if_loop_invariant():
    sizes, values = analyze_main(
        "%x: tensor<?xf32>",
        """%same, %grown = scf.for %i = %c0 to %c3 step %c1 iter_args(%a = %x, %b = %x)
            -> (tensor<?xf32>, tensor<?xf32>) {
          %n = tensor.dim %a, %c0 : tensor<?xf32>
          %new = tensor.empty(%n) : tensor<?xf32>
          %more = tensor.concat dim(0) %b, %a : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
          scf.yield %new, %more : tensor<?xf32>, tensor<?xf32> }""",
    )
    assert not sizes.is_argument_derived(sizes.infer_dim(values["more"], 0))
    assert not sizes.is_argument_derived(sizes.infer_dim(values["grown"], 0))
    assert sizes.infer_shape(values["same"]) == sizes.infer_shape(values["x"])


def test_call_result_shape_is_expressed_in_caller_sizes():
    sizes, values = analyze_main(
        "%x: tensor<?xf32>",
        "%y = func.call @twice(%x) : (tensor<?xf32>) -> tensor<?xf32>",
        """func.func private @twice(%a: tensor<?xf32>) -> tensor<?xf32> {
          %b = tensor.concat dim(0) %a, %a : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
          return %b : tensor<?xf32> }""",
    )
    assert sizes.infer_dim(values["y"], 0) == 2 * sizes.infer_dim(values["x"], 0)


@pytest.mark.parametrize("is_leading", [True, False])
def test_only_leading_assertions_constrain_sizes(is_leading):
    sizes, values = analyze_main(
        "%x: memref<?xf32>, %y: memref<?xf32> {memory.max_shape = array<i64: 6>}",
        ("" if is_leading else "memref.copy %x, %x : memref<?xf32> to memref<?xf32>\n")
        + """%n = memref.dim %x, %c0 : memref<?xf32>
        %m = memref.dim %y, %c0 : memref<?xf32>
        %same = arith.cmpi eq, %n, %m : index
        cf.assert %same, "lengths" """,
    )
    assert (sizes.infer_shape(values["x"]) == sizes.infer_shape(values["y"])) == is_leading
    assert sizes.compute_interval(sizes.infer_dim(values["x"], 0)).high == (
        6 if is_leading else None
    )
    assert sizes.infer_value(values["same"]).constant is None


def test_long_op_chain_does_not_exceed_recursion_limit():
    steps = "\n".join(f"%s{i + 1}x = arith.addi %s{i}x, %c1 : index" for i in range(1500))
    sizes, values = analyze_main(format_ranged_argument("%s0x", 0, 5), steps)
    assert sizes.compute_interval(sizes.infer_value(values["s1500x"])) == Interval(1500, 1505)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("tensor<?xf32> {memory.max_shape = array<i64: 1, 2>}", "expected 1 numbers"),
        ("tensor<?xf32> {memory.max_shape = array<i64: -4>}", "negative"),
        ("tensor<?xf32> {memory.max_shape = 4}", "expected memory.max_shape = array"),
        ("tensor<8xf32> {memory.max_shape = array<i64: 4>}", "8, which contradicts"),
        (
            "tensor<?xf32> {memory.min_shape = array<i64: 5>, memory.max_shape = array<i64: 4>}",
            "above",
        ),
        ("tensor<?xf32> {memory.range = array<i64: 0, 4>}", "is for integers"),
        ("index {memory.range = array<i64: 4, 3>}", "above its high end"),
        ("index {memory.range = array<i64: 4>}", "LOW, HIGH"),
        ("i8 {memory.range = array<i64: 300, 400>}", "no i8 lies in"),
        ("f32 {memory.range = array<i64: 0, 1>}", "belongs on an integer"),
    ],
)
def test_invalid_bounds_error_names_value(argument, message):
    with pytest.raises(memplan.MemplanError, match=f"%length.*{message}") as exc_info:
        sizes, values = analyze_main(f"%length: {argument}", "")
        sizes.initialize_function(values["length"].block.parent_op())
    assert exc_info.value.place


BINARY_OPS = "addi subi muli minsi maxsi minui maxui andi ori xori"
DIVISIONS = "divsi divui remsi remui floordivsi ceildivsi ceildivui shli shrsi shrui"
PREDICATES = "eq ne slt sle sgt sge ult ule ugt uge"


def generate_arithmetic(random):
    """Returns random i64 arithmetic on %a and %b, partly in narrower types, and its results."""
    lines, names = [], ["%a", "%b"]

    def emit_op(text):
        lines.append(f"%v{len(lines)} = arith.{text}")
        return f"%v{len(lines) - 1}"

    for _ in range(8):
        type = random.choice(["i64", "i64", "i8", "i1"])
        constant = emit_op(
            f"constant {random.choice([-128, -3, -1, 0, 1, 2, 7, 100, 2**62])} : i64"
        )
        x, y = (random.choice([*names[-3:], *names, constant]) for _ in range(2))
        if type != "i64":
            x, y = (emit_op(f"trunci {value} : i64 to {type}") for value in (x, y))
        kind = random.choice(
            [BINARY_OPS, BINARY_OPS, PREDICATES, BINARY_OPS if type == "i1" else DIVISIONS]
        )
        name = random.choice(kind.split())
        if kind == DIVISIONS:
            y = emit_op(
                f"constant {random.choice([1, 2, 3, 4] + [-3] * ('sh' not in name))} : {type}"
            )
        if kind == PREDICATES:
            first, second = random.sample([x, y], 2)
            result = emit_op(
                f"select {emit_op(f'cmpi {name}, {x}, {y} : {type}')}, {first}, {second} : {type}"
            )
        else:
            result = emit_op(f"{name} {x}, {y} : {type}")
        if type != "i64":
            result = emit_op(f"{random.choice(['extsi', 'extui'])} {result} : {type} to i64")
        names.append(result)
    return "\n".join(lines), names[2:]


@pytest.mark.parametrize("seed", range(60))
def test_bounds_and_materialized_sizes_match_execution(seed):
    random = Random(seed)
    body, names = generate_arithmetic(random)
    ranges = [sorted(random.sample([-130, -5, 0, 1, 6, 90, 300], 2)) for _ in "ab"]
    signature = ", ".join(
        format_ranged_argument(name, *bounds, "i64") for name, bounds in zip(["%a", "%b"], ranges)
    )
    result_types = ", ".join(["i64"] * 2 * len(names))
    return_text = f"return {', '.join(names * 2)} : {result_types}"
    module = memplan.parse(
        f"func.func @main({signature}) -> ({result_types}) {{\n{body}\n{return_text} }}"
    )
    return_op, sizes = module.body.block.first_op.body.block.last_op, Sizes()
    symbolic_sizes = [sizes.infer_value(value) for value in return_op.operands[: len(names)]]
    for index, size in enumerate(symbolic_sizes):
        return_op.operands[index] = SizeWriter(
            sizes.algebra, Builder(InsertPoint.before(return_op))
        ).write(size, i64)
    for arguments in product(*([low, random.randint(low, high), high] for low, high in ranges)):
        actual = interpret(module, "main", list(map(np.int64, arguments)))
        assert actual[: len(names)] == actual[len(names) :]
        for size, value in zip(symbolic_sizes, actual):
            assert (
                sizes.compute_interval(size).low_or_inf
                <= int(value)
                <= sizes.compute_interval(size).high_or_inf
            )
