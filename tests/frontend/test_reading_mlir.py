"""Tests of the MLIR reader's source locations, resources, limits and errors."""

import random
import re

import numpy as np
import pytest
from support.paths import TESTS_DIRECTORY
from xdsl.context import Context
from xdsl.dialect_interfaces.op_asm import OpAsmDialectInterface
from xdsl.dialects import get_all_dialects, memref
from xdsl.dialects.builtin import Builtin
from xdsl.irdl import IRDLOperation, irdl_op_definition
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError

import memplan
from memplan import MemplanError, limits
from memplan.dialects.arrays import array_to_attribute, attribute_to_array
from memplan.dialects.locations import format_location, format_value_name
from memplan.dialects.structured import as_structured
from memplan.frontend import load
from memplan.frontend.arrays import read_npz
from memplan.frontend.mlir import create_context

ARGUMENTS = (
    "%t: tensor<4x6xf32>, %d: tensor<?x5xf32>, %m: memref<4x6xf32>, %bytes: memref<16xi8>, "
    "%n: index, %x: f32, %c: i1"
)
WEIGHTS = """func.func @main() -> tensor<2xi32> {
  %0 = arith.constant dense_resource<blob> : tensor<2xi32>
  return %0 : tensor<2xi32>
}
{-# dialect_resources: {builtin: {blob: "0x04000000DATA"}} #-}"""


def wrap_in_function(body):
    return f"func.func @main({ARGUMENTS}) {{\n{body}\nreturn\n}}"


def create_upstream_context():
    context = Context()
    for name, factory in get_all_dialects().items():
        context.register_dialect(name, factory)
    return context


def read_first_constant(module):
    return attribute_to_array(next(op for op in module.walk() if op.name == "arith.constant").value)


def build_generic(index, operands="%d : tensor<?x5xf32>"):
    return f"""%0 = linalg.generic {{iterator_types = ["parallel", "parallel"], indexing_maps = [
        affine_map<(i, j) -> ({index})>, affine_map<(i, j) -> (i, j)>]}}
        ins({operands}) outs(%t : tensor<4x6xf32>) {{
        ^bb0(%a: f32, %b: f32): linalg.yield %a : f32 }} -> tensor<4x6xf32>"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%0 = tensor.frob %t", "unsupported op tensor.frob"),
        ("%0 = arith.negf %y : f32", "%y is not defined"),
        ('cf.assert %c, "' + "never closed " * 9, "string is not closed"),
        ("%0 = arith.constant dense<[1, 2]> : tensor<3xi8>", r"cannot have the shape \[2\]"),
        ('%0 = arith.constant dense<"0x0102"> : tensor<3xi8>', "needs 3 bytes, not 2"),
        ("%0 = arith.constant dense<0> : tensor<99999x99999xi8>", "at most 2147483648 bytes"),
        (f"%0 = tensor.empty() : tensor<{'1x' * 33}f32>", "rank is 33, and the limit is 32"),
        (f"%0 = tensor.empty() : tensor<{1 << 63}xf32>", "does not fit in 64 bits"),
        ("scf.if %c {" * 5000, "limit is 64 levels"),
        ("%0 = arith.negf %x {a = " + "[" * 5000, "nested too deeply"),
        ("%0 = affine.apply affine_map<(i) -> (i" + " + i" * 5000 + ")>(%n)", "256 operators"),
        ("%0 = affine.apply affine_map<(i) -> (i mod 0)>(%n)", "division by zero"),
        ("%0 = arith.extf %x : f32 to f16", "must be wider"),
        ("%0 = tensor.empty() : tensor<?xf32>", "expected 1 dynamic sizes"),
        ("%0 = tensor.extract %t[%n] : tensor<4x6xf32>", "does not match the tensor rank"),
        ("%0 = tensor.from_elements %x : tensor<2xf32>", "expected 2 elements"),
        ("%0 = tensor.cast %t : tensor<4x6xf32> to tensor<4x6xf16>", "different element types"),
        (build_generic("i, j"), "has size 6, but an earlier dimension on loop d1 has size 5"),
        (build_generic("i, j + 1", "%t : tensor<4x6xf32>"), "reaches 6"),
        (build_generic("i, j - i", "%t : tensor<4x6xf32>"), "reaches -3"),
        (build_generic("i"), "needs a map from 2 loops to 2 indices"),
        (build_generic("i, j", "%m : memref<4x6xf32>"), "all tensors or all memrefs"),
        ("%0 = linalg.index 0 : index", "in the body of a linalg op"),
        ("linalg.fill ins(%x, %x : f32, f32) outs(%m : memref<4x6xf32>)", "expected 1 inputs"),
        (
            "linalg.transpose ins(%m : memref<4x6xf32>) outs(%m : memref<4x6xf32>)"
            " permutation = [0, 0]",
            "not a permutation",
        ),
        (
            "%0 = tensor.extract_slice %t[0, 2] [4, 3] [1, 2] : tensor<4x6xf32> to tensor<4x3xf32>",
            "reaches index 6 of dimension 1",
        ),
        (
            "%0 = tensor.extract_slice %t[0, 0] [2, 3] [1, 1] : tensor<4x6xf32> to tensor<3xf32>",
            "sizes 2x3 cannot have the type",
        ),
        (
            "%0 = tensor.collapse_shape %t [[0, 1]] : tensor<4x6xf32> into tensor<25xf32>",
            "static value of 24",
        ),
        (
            "%0 = memref.subview %m[1, 0] [2, 6] [1, 1] : memref<4x6xf32> to memref<2x6xf32>",
            "an offset of 0, but the view has 6",
        ),
        (
            "%0 = memref.subview %m[0, 0] [2, 3] [1, 1] : memref<4x6xf32> to memref<2x3xf32>",
            "a stride of 3, but the view has 6",
        ),
        ("%0 = memref.view %bytes[%n][] : memref<16xi8> to memref<5xf32>", "overruns its source"),
        ("memref.copy %m, %bytes : memref<4x6xf32> to memref<16xi8>", "different element types"),
        ("%0 = scf.if %c -> f32 { scf.yield %x : f32 }", "needs an else region"),
        ("%0 = scf.if %c -> f32 { scf.yield %c : i1 } else {}", r"\(f32\), but got \(i1\)"),
        ("cf.br ^next ^next(%y: f32):", r"0 operands for successor"),
    ],
    ids=lambda text: text[:40],
)
def test_invalid_ir_gives_a_one_line_error_with_a_location(body, message):
    with pytest.raises(MemplanError, match=message) as raised:
        memplan.parse(wrap_in_function(body), "bad.mlir")
    assert re.fullmatch(r"bad\.mlir:2:\d+: error: .+", raised.value.format_diagnostic())


def test_corrupt_text_raises_only_memplan_error():
    rng = random.Random(0)
    texts = [
        t
        for p in sorted(TESTS_DIRECTORY.glob("dialects/syntax/*"))
        for t in p.read_text().split("// -----")
    ]
    error_count = 0
    for _ in range(400):
        tokens = re.findall(r"[\w%.]+|\s+|.", rng.choice(texts))
        index = rng.randrange(len(tokens))
        tokens[index : rng.choice([index + 1, index + 3, None])] = rng.choice(
            [[], rng.choice(tokens)]
        )
        try:
            str(memplan.parse("".join(tokens)))
        except MemplanError as error:
            error_count += 1
            assert error.place and "\n" not in str(error)
    assert error_count > 200


@pytest.mark.parametrize(
    "body",
    [
        "%0 = arith.negf %late : f32\n%late = arith.negf %x : f32",
        "%late = scf.if %c -> f32 { scf.yield %late : f32 } else { scf.yield %x : f32 }",
        "cf.cond_br %c, ^a, ^b ^a: %late = arith.negf %x : f32 cf.br ^b"
        " ^b: %0 = arith.negf %late : f32",
    ],
)
def test_a_definition_must_dominate_its_uses(body):
    with pytest.raises(MemplanError, match=r":2:\d+: the definition of %late does not dominate"):
        load(memplan.parse(wrap_in_function(body)))


def test_a_dominating_block_may_come_later_in_the_text():
    body = "cf.br ^a ^b: %0 = arith.negf %y : f32 return ^a: %y = arith.negf %x : f32 cf.br ^b ^c:"
    assert len(load(memplan.parse(wrap_in_function(body))).module.body.op.body.blocks) == 4


def test_directed_rounding_is_not_compiled():
    with pytest.raises(MemplanError, match="only supported rounding mode"):
        load(memplan.parse(wrap_in_function("%0 = arith.truncf %x upward : f32 to f16")))


def test_locations_and_value_names():
    body = """%12 = arith.negf %x : f32
    %alloc_3 = arith.negf %x : f32 loc(#later)
    %pair:2 = math.sincos %x : f32 loc("a name")
    %0 = arith.negf %x : f32 loc(fused<"why">["layer", callsite("net.py":3:4 to :9 at unknown)])"""
    module = memplan.parse(wrap_in_function(body) + '#later = loc("net.py":7:1)', "m.mlir")
    ops = [op for op in module.clone().walk() if op.results]
    assert [*map(format_location, ops)] == ["m.mlir:2:1", "net.py:7:1", "m.mlir:4:5", "net.py:3:4"]
    assert [format_value_name(op.results[-1]) for op in ops] == ["%12", "%alloc_3", "%pair#1", "%0"]


def test_numbered_names_print_without_a_clash():
    body = "\n".join(f"%{name} = arith.negf %x : f32" for name in ("a", "a_2", "a_1_1"))
    assert str(memplan.parse(str(memplan.parse(wrap_in_function(body))))).count("arith.negf") == 3


def test_resources_belong_to_their_module():
    store = Builtin.get_interface(OpAsmDialectInterface)._blob_storage
    before = dict(store)
    first = memplan.parse(WEIGHTS.replace("DATA", "0100000002000000"))
    second = memplan.parse(WEIGHTS.replace("DATA", "0300000004000000"))
    assert read_first_constant(memplan.parse(str(first))).tolist() == [1, 2]
    assert read_first_constant(second.clone()).tolist() == [3, 4]
    assert store == before


@pytest.mark.parametrize("key", ["layer0", '"a b"'])
def test_resource_without_blob_keeps_its_key(key):
    value = f"dense_resource<{key}> : tensor<4xf32>"
    text = f'"npu.weights"() {{value = {value}, list = [{value}]}} : () -> ()'
    module = memplan.parse(text, context=create_context(allow_unregistered=True))
    assert memplan.dialects.to_text(module).count(value) == 2


def test_nested_resource_keeps_its_blob():
    text = """"npu.weights"() {list = [{w = dense_resource<w> : tensor<2xi8>}]} : () -> ()
    {-# dialect_resources: {builtin: {w: "0x040000000102"}} #-}"""
    module = memplan.parse(text, context=create_context(allow_unregistered=True))
    assert "dense<[1, 2]>" in memplan.dialects.to_text(module)


def test_memref_of_unregistered_element_type():
    text = "func.func private @f(memref<4x!npu.cell>)"
    assert text in str(memplan.parse(text, context=create_context(allow_unregistered=True)))


def test_short_and_missing_resources():
    with pytest.raises(MemplanError, match=r":2:3: .* needs 8 bytes, not 4"):
        memplan.parse(WEIGHTS.replace("DATA", "01000000"))
    Parser(create_upstream_context(), WEIGHTS.replace("DATA", "00" * 8)).parse_module()
    with pytest.raises(MemplanError, match="is missing"):
        read_first_constant(memplan.parse(WEIGHTS.partition("{-#")[0]))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f8", ">f4"])
def test_arrays_round_trip(dtype):
    array = (np.arange(6).reshape(3, 2) % 3).astype(dtype).T
    assert np.array_equal(attribute_to_array(array_to_attribute(array)), array)


def test_upstream_module_is_verified_and_not_modified():
    body = "%0 = tensor.extract_slice %t[3, 0] [2, 6] [1, 1] : tensor<4x6xf32> to tensor<2x6xf32>"
    module = Parser(create_upstream_context(), wrap_in_function(body)).parse_module()
    with pytest.raises(MemplanError, match="out of bounds"):
        load(module)
    module.verify()


def test_upstream_pooling_has_the_correct_body():
    text = """func.func @f(%a: tensor<1x1x2x2xf32>, %w: tensor<2x2xf32>, %o: tensor<1x1x1x1xf32>) {
      %0 = linalg.pooling_nchw_max {strides = dense<1> : tensor<2xi64>,
        dilations = dense<1> : tensor<2xi64>} ins(%a, %w : tensor<1x1x2x2xf32>, tensor<2x2xf32>)
        outs(%o : tensor<1x1x1x1xf32>) -> tensor<1x1x1x1xf32>
      return }"""
    module = Parser(create_upstream_context(), text).parse_module()
    body = next(filter(None, map(as_structured, module.walk()))).body
    assert [operand.index for operand in body.first_op.operands] == [2, 0]


def test_register_changes_one_context_only():
    @irdl_op_definition
    class CustomMaxOp(IRDLOperation):
        name = "affine.max"

    text = wrap_in_function("memref.copy %m, %m : memref<4x6xf32> to memref<4x6xf32>")
    for context in Context(), create_upstream_context():
        context.load_op(CustomMaxOp)
        memplan.dialects.register(context)
        memplan.dialects.register(context)
        assert any(isinstance(op, memref.CopyOp) for op in Parser(context, text).parse_op().walk())
        assert context.get_op("affine.max") is CustomMaxOp
    with pytest.raises(ParseError):
        Parser(create_upstream_context(), text).parse_module()


def test_files(tmp_path, monkeypatch):
    path = tmp_path / "model.mlir"
    with pytest.raises(MemplanError, match=r"model\.mlir: No such file"):
        load(path)
    path.write_text(wrap_in_function("// é").replace("\n", "\r\n"), "utf-8-sig")
    assert format_location(load(path).module.body.op.body.op) == f"{path}:3:1"
    path.write_text(wrap_in_function(""), "utf-16")
    with pytest.raises(MemplanError, match="not UTF-8"):
        load(path)
    monkeypatch.setattr(limits, "MLIR_FILE_BYTES", 10)
    with pytest.raises(MemplanError, match="the limit is 10"):
        load(path)
    with pytest.raises(MemplanError, match=r"memplan\.parse"):
        load(wrap_in_function(""))


def test_archives(tmp_path, monkeypatch):
    path = tmp_path / "arrays.npz"
    np.savez(path, z=np.arange(900), a=np.ones(2))
    assert [(name, array.size) for name, array in read_npz(path).items()] == [("z", 900), ("a", 2)]
    content = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(MemplanError, match="the limit is 99"):
        patch.setattr(limits, "ARRAY_FILE_BYTES", 99)
        read_npz(path)
    for damaged in b"", content[:-30], content[:3000] + b"\xff" + content[3001:]:
        path.write_bytes(damaged)
        with pytest.raises(
            MemplanError, match=r"arrays\.npz: cannot read the file as an \.npz file"
        ):
            read_npz(path)
    np.savez(path, objects=np.array([{}]))
    with pytest.raises(MemplanError, match="allow_pickle=False"):
        read_npz(path)
