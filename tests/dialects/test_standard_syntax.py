"""Checks that programs round-trip unchanged between memplan and upstream MLIR."""

import re
from io import StringIO

import numpy as np
import pytest
from support.paths import TESTS_DIRECTORY
from torch_mlir import ir, passmanager
from torch_mlir.dialects.linalg import ElementwiseKind
from xdsl.dialects import get_all_dialects

from memplan.dialects import to_text
from memplan.dialects.arrays import attribute_to_array
from memplan.dialects.memory import CAPTURES
from memplan.dialects.printer import PortablePrinter
from memplan.dialects.standard import DIALECTS
from memplan.dialects.standard.linalg_bodies import ARITY
from memplan.dialects.standard.linalg_specs import NAMED_OP_SPECS
from memplan.dialects.standard.parser import ModuleParser
from memplan.dialects.structured import as_structured
from memplan.dialects.verification import verify
from memplan.frontend.mlir import create_context, parse

PROGRAMS = {
    f"{path.stem}-{index}": text
    for path in sorted((TESTS_DIRECTORY / "dialects/syntax").glob("*.mlir"))
    for index, text in enumerate(path.read_text().split("// -----"))
}
UPSTREAM_CLASSES = {
    op.name: op for name in DIALECTS for op in get_all_dialects()[name]().operations
}
CONTEXT = ir.Context()
CONTEXT.enable_multithreading(False)


def run_upstream(text, passes="", **print_options):
    """Returns `text` as upstream MLIR prints it after running `passes`."""
    module = ir.Module.parse(text, CONTEXT)
    passmanager.PassManager.parse(f"builtin.module({passes})", CONTEXT).run(module.operation)
    text = module.operation.get_asm(**print_options)
    # xDSL requires what MLIR implies: a global's visibility, and the operand groups of a DMA.
    return re.sub(r'(?<=global) "public"| {operandSegmentSizes = array<[^>]*>}', "", text)


def parse_verbatim(text):
    """Parses `text` without the rewrites that `parse` applies to satisfy xDSL's verifier."""
    module = ModuleParser(create_context(), text, "test.mlir").read()
    verify(module)
    for op in module.walk():
        assert type(op) is UPSTREAM_CLASSES.get(op.name, type(op))
        # Ignore the duplicate of this attribute that a declaration itself carries.
        op.attributes.pop(CAPTURES, None)
    return module


def print_module(module, **print_options):
    stream = StringIO()
    PortablePrinter(stream, **print_options).print_op(module)
    return stream.getvalue()


def assert_round_trip_matches_upstream(text):
    expected = run_upstream(text)
    forms = [{}, {"print_generic_op_form": True}, {"enable_debug_info": True}]
    for form in [text, *(run_upstream(text, **form) for form in forms)]:
        module = parse_verbatim(form)
        for options in {}, {"print_generic_format": True}, {"print_debuginfo": True}:
            assert run_upstream(print_module(module, **options)) == expected
    for options in {}, {"print_generic_format": True}, {"print_debuginfo": True}:
        assert (
            run_upstream(
                print_module(parse_verbatim(print_module(parse_verbatim(text), **options)))
            )
            == expected
        )


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_round_trips(name):
    assert_round_trip_matches_upstream(PROGRAMS[name])


def format_named_op(name, inputs, output, prefix=""):
    """Returns a function that applies the named op `name` to dynamically sized operands."""
    spec = NAMED_OP_SPECS[name]
    ranks = [2] * (len(inputs) + 1)
    if spec.signature:
        ranks = [len(indices) for indices in spec.signature.split(": ")[1].split(",")]
    types = [f"tensor<{'?x' * rank}{kind}>" for rank, kind in zip(ranks, [*inputs, output])]
    for position in {"linalg.fill": [0]}.get(name, [2, 3] if len(inputs) == 4 else []):
        types[position] = inputs[position]
    if "strides" in spec.properties:
        count = sum(map(str.isupper, spec.signature.split(":")[0]))
        strides, dilations = [2, 3, 4][:count], [5, 6, 7][:count]
        kind = f"tensor<{count}xi64>"
        prefix = f"{{strides = dense<{strides}> : {kind}, dilations = dense<{dilations}> : {kind}}}"
    names = [f"%a{position}" for position in range(len(types))]
    arguments = ", ".join(map("{}: {}".format, names, types))
    return f"""func.func @f({arguments}) -> {types[-1]} {{
      %0 = {name} {prefix} ins({", ".join(names[:-1])} : {", ".join(types[:-1])})
        outs({names[-1]} : {types[-1]}) -> {types[-1]}
      return %0 : {types[-1]}
    }}"""


def extract_semantics(text):
    """Returns the maps, reductions and body expression of the first structured op in `text`."""
    structured_op = next(filter(None, map(as_structured, parse(text).walk())))
    terms = {argument: argument.index for argument in structured_op.body.args}

    def build_term(value):
        if value in terms:
            return terms[value]
        op = value.owner
        operands = [*map(build_term, op.operands)]
        # xDSL's accumulator is the rhs; MLIR's is the lhs.
        if op.name in ("arith.addf", "arith.addi"):
            operands.sort(key=str)
        return op.name, op.properties.get("value"), value.type, *operands

    return (
        structured_op.maps,
        structured_op.reductions,
        build_term(structured_op.body.last_op.operands[0]),
    )


def list_element_types(name, arity):
    function = name.removeprefix("linalg.")
    if arity == 4:
        return [(["i8", "i8", "i32", "i32"], "i32")]
    if function == "select":
        return [(["i1", "f32", "f32"], "f32")]
    if (NAMED_OP_SPECS.get(name) and NAMED_OP_SPECS[name].signature) or function == "copy":
        pairs = [("i8", "i32"), ("i64", "i16")]
        if "unsigned" not in name:
            pairs += [("f16", "f32"), ("f64", "f32"), ("i8", "f32"), ("f32", "i32"), ("i1", "i1")]
        return [([source] * arity, target) for source, target in pairs]
    kinds = ["i32"] if "unsigned" in name else ["f32"]
    if function.split("_")[0] in ("add", "sub", "mul", "div", "max", "min"):
        kinds.append("i16")
    return [([kind] * arity, kind) for kind in kinds]


def assert_semantics_match_upstream(text):
    assert extract_semantics(text) == extract_semantics(
        run_upstream(text, "linalg-generalize-named-ops")
    )


NAMED_OPS = [
    name
    for name in NAMED_OP_SPECS
    if name not in ("linalg.elementwise", "linalg.contract") and "_transpose_" not in name
]


@pytest.mark.parametrize("name", NAMED_OPS)
def test_named_op_matches_upstream(name):
    texts = [
        format_named_op(name, *types)
        for types in list_element_types(name, NAMED_OP_SPECS[name].input_count)
    ]
    assert_round_trip_matches_upstream(texts[0])
    for text in texts:
        assert_semantics_match_upstream(text)


@pytest.mark.parametrize("kind", [kind.name for kind in ElementwiseKind])
def test_elementwise_kind(kind):
    for types in list_element_types(kind, ARITY[kind]):
        prefix = f"kind=#linalg.elementwise_kind<{kind}>"
        assert_semantics_match_upstream(format_named_op("linalg.elementwise", *types, prefix))


@pytest.mark.parametrize("name", ["linalg.matmul", "linalg.batch_matmul", "linalg.copy"])
@pytest.mark.parametrize("output", ["i32", "f32"])
def test_unsigned_cast(name, output):
    cast = "{cast = #linalg.type_fn<cast_unsigned>}"
    assert_semantics_match_upstream(
        format_named_op(name, ["i8"] * NAMED_OP_SPECS[name].input_count, output, cast)
    )


@pytest.mark.parametrize(
    ("name", "loops", "operands"),
    [
        ("matmul_transpose_a", "m, n, k", ["k, m", "k, n", "m, n"]),
        ("matmul_transpose_b", "m, n, k", ["m, k", "n, k", "m, n"]),
        ("batch_matmul_transpose_a", "b, m, n, k", ["b, k, m", "b, k, n", "b, m, n"]),
        ("batch_matmul_transpose_b", "b, m, n, k", ["b, m, k", "b, n, k", "b, m, n"]),
    ],
)
def test_legacy_transposed_matmul_equals_contract(name, loops, operands):
    legacy = format_named_op(f"linalg.{name}", ["f16", "f16"], "f32")
    maps = ", ".join(f"affine_map<({loops}) -> ({indices})>" for indices in operands)
    contract = legacy.replace(name, f"contract indexing_maps = [{maps}]")
    assert extract_semantics(legacy) == extract_semantics(contract)
    assert_semantics_match_upstream(contract)


def test_model_weights_survive_round_trip():
    def collect_weights(text):
        values = (op.properties.get("value") for op in parse(text).walk())
        return [attribute_to_array(value) for value in values if value and value.name == "dense"]

    text = (TESTS_DIRECTORY / "models" / "unet.mlir").read_text()
    before, after = collect_weights(text), collect_weights(run_upstream(to_text(parse(text))))
    assert len(before) == len(after) > 50
    assert all(map(np.array_equal, before, after))
