import pytest
from xdsl.dialects.builtin import MemRefType, ModuleOp, f32
from xdsl.printer import Printer
from xdsl.transforms.common_subexpression_elimination import cse
from xdsl.transforms.dead_code_elimination import dce
from xdsl.utils.exceptions import VerifyException

import memplan
from memplan.dialects import AllocStorageOp, AllocTensorOp, KillObjectOp


def parse_function(body):
    return memplan.parse(f"func.func @f(%n: index, %given: !memory.storage) {{\n{body}\nreturn }}")


def parse_allocation(storage, tensor):
    return parse_function(
        f"%s = memory.alloc_storage{storage}\n%t = memory.alloc_tensor %s{tensor}"
    )


def test_custom_and_generic_forms_round_trip(capsys):
    module = parse_function("""
        %a = memory.alloc_storage(128) {memory.arena}
        %b = memory.alloc_storage(%n) {alignment = 256, device = 1, scope = "l1",
                                       element_type = f16}
        %c = memory.alloc_tensor %a[64] : memref<4x4xf32>
        %d = memory.alloc_tensor %b[%n] (%n, %n) {alignment = 128} : memref<?x2x?xf16, 1>
        %e = memory.alloc_tensor %given[4096] : memref<i1>
        memory.kill_object %a : !memory.storage
        memory.kill_object %c : memref<4x4xf32>""")
    Printer(print_generic_format=True).print_op(module)
    for text in str(module), capsys.readouterr().out:
        assert memplan.parse(text).is_structurally_equivalent(module)
    _, second = (op for op in module.walk() if isinstance(op, AllocStorageOp))
    assert (second.size.name_hint, second.device.value.data, second.scope.data) == ("n", 1, "l1")


@pytest.mark.parametrize(
    ("tensor", "size"),
    [
        ("[0] : memref<2x3xi1>", 6),
        ("[8] : memref<2xindex>", 24),
        ("[0] : memref<3xi24>", 12),
        ("[0] : memref<2xvector<3xf32>>", 32),
        ("[0] : memref<2xcomplex<f64>>", 32),
        ("[0] : memref<2x64xf32, strided<[65, 1], offset: 1>>", 520),
        ("[16] : memref<0x7xf32>", 16),
        ("[16] (%n) : memref<?xf32>", 16),
        ("[%n] : memref<4xf32>", 16),
    ],
)
def test_tensor_must_fit_its_storage(tensor, size):
    parse_allocation(f"({size})", tensor)
    with pytest.raises(memplan.MemplanError, match=r"<string>:3:1: .*overruns its storage"):
        parse_allocation(f"({size - 1})", tensor)


@pytest.mark.parametrize(
    ("storage", "tensor", "message"),
    [
        ("(64)", "[2] : memref<2xf32>", "offset 2 is misaligned"),
        ("(%n)", "[32] {alignment = 64} : memref<2xf32>", "offset 32 is misaligned"),
        ("(64) {alignment = 4}", "[0] : memref<2xf64>", "its storage has 4"),
        ("(64)", "[0] {alignment = 3} : memref<2xi8>", "power of two"),
        ("(64) {alignment = 0}", "[0] : memref<2xi8>", "power of two"),
        ("(64)", "[0] : memref<?xf32>", "1 dynamic dimensions, but 0"),
        ("(64)", "[0] (%n) : memref<2xf32>", "0 dynamic dimensions, but 1"),
        ("(64)", "[-4] : memref<2xf32>", "must not be negative"),
        ("(-1)", "[0] : memref<0xf32>", "must not be negative"),
        ("(64) {device = -2}", "[0] : memref<2xf32>", "-1 for the host"),
        ("(64)", "[0] : memref<4294967296x4294967296xf32>", "overruns"),
    ],
)
def test_invalid_allocation_is_rejected(storage, tensor, message):
    with pytest.raises(memplan.MemplanError, match=message):
        parse_allocation(storage, tensor)


def test_size_as_both_attribute_and_operand_is_rejected():
    with pytest.raises(memplan.MemplanError, match="size must be given once"):
        parse_function(
            '%s = "memory.alloc_storage"(%n) <{static_size = 8}> : (index) -> !memory.storage'
        )


def test_programmatically_built_ops_are_verified():
    storage = AllocStorageOp(16)
    tensor = AllocTensorOp(storage, 4, MemRefType(f32, [4]))
    with pytest.raises(VerifyException, match="overruns"):
        ModuleOp([storage, tensor, KillObjectOp(tensor)]).verify()


def test_cse_and_dce_keep_allocations_and_kills():
    module = parse_function("""
        %a = memory.alloc_storage(64)
        %b = memory.alloc_storage(64)
        %c = memory.alloc_tensor %a[0] : memref<4xf32>
        %d = memory.alloc_tensor %a[0] : memref<4xf32>
        memory.kill_object %a : !memory.storage
        memory.kill_object %b : !memory.storage
        memory.kill_object %c : memref<4xf32>
        memory.kill_object %d : memref<4xf32>""")
    before = str(module)
    cse(module)
    dce(module)
    assert str(module) == before
