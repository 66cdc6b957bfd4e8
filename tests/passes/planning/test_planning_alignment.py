"""Checks that a buffer gets the alignment that the element types of its views require."""

import numpy as np
import pytest
from support.plans import EXECUTORS, apply_passes, parse_shorthand, plan_program
from xdsl.dialects.builtin import IntegerAttr

from memplan import MemplanError, passes
from memplan.dialects import AllocTensorOp

PROGRAM = """
!R = memref<64xi8, 1>
!D = memref<4xf64, 1>
func.func private @identity(%x: !R) -> !R { return %x : !R }
func.func private @view(%x: !R) -> !D {
  %zero = arith.constant 0 : index
  %v = memref.view %x[%zero][] : !R to !D
  return %v : !D
}
func.func @main(%c: i1, %n: index, %other: !R) {
  constants
  %c8 = arith.constant 8 : index
  %odd = new : memref<65xi8, 1>
  %raw = new : !R
  VIEW
  "other.use"(%odd, %raw) : (memref<65xi8, 1>, !R) -> ()
  return
}"""
AS_DOUBLES = "\n%v = memref.view %source[%c0][] : !R to !D"
VIEWS = {
    "direct": (8, "%v = memref.view %raw[%c8][] : !R to !D"),
    "computed shift": (8, "%v = memref.view %raw[%n][] : !R to !D"),
    "vector": (32, "%v = memref.view %raw[%c0][] : !R to memref<2xvector<8xf32>, 1>"),
    "view of a view": (
        8,
        """%inner = memref.view %raw[%c4][] : !R to memref<60xi8, 1>
        %v = memref.view %inner[%c4][] : memref<60xi8, 1> to !D""",
    ),
    "cast": (8, "%source = memref.cast %raw : !R to !R" + AS_DOUBLES),
    "subview": (
        8,
        """%part = memref.subview %raw[0] [32] [1] : !R to memref<32xi8, strided<[1]>, 1>
        %dense = memref.cast %part : memref<32xi8, strided<[1]>, 1> to memref<32xi8, 1>
        %v = memref.view %dense[%c0][] : memref<32xi8, 1> to !D""",
    ),
    "reinterpret_cast": (
        8,
        """%source = memref.reinterpret_cast %raw to offset: [0], sizes: [64], strides: [1]
          : !R to !R"""
        + AS_DOUBLES,
    ),
    "select": (8, "%source = arith.select %c, %raw, %other : !R" + AS_DOUBLES),
    "loop": (
        8,
        """%source = scf.for %i = %c0 to %n step %c1 iter_args(%x = %other) -> !R {
          scf.yield %raw : !R
        }"""
        + AS_DOUBLES,
    ),
    "call result": (8, "%source = func.call @identity(%raw) : (!R) -> !R" + AS_DOUBLES),
    "callee": (8, "%v = func.call @view(%raw) : (!R) -> !D"),
    "launched function": (8, '"other.launch"(%raw) {kernel = @view} : (!R) -> ()'),
    "memory": (
        8,
        """%slot = memref.alloca() : memref<!R>
        memref.store %raw, %slot[] : memref<!R>
        %source = memref.load %slot[] : memref<!R>"""
        + AS_DOUBLES,
    ),
    "assume_alignment": (
        128,
        '%v = "memref.assume_alignment"(%raw) <{alignment = 128 : i32}> : (!R) -> !R',
    ),
    "type_cast": (64, '%v = "vector.type_cast"(%raw) : (!R) -> memref<vector<64xi8>, 1>'),
}


def find_tensor(module, name):
    tensors = (op for op in module.walk() if isinstance(op, AllocTensorOp))
    return next(op for op in tensors if op.tensor.name_hint == name)


@pytest.mark.parametrize("case", VIEWS)
def test_view_raises_the_alignment_of_its_source(case):
    alignment, view = VIEWS[case]
    module = plan_program(PROGRAM.replace("VIEW", view)).module
    tensor = find_tensor(module, "raw")
    arena = tensor.storage.owner
    assert tensor.offset % alignment == 0 and arena.alignment.value.data == alignment
    del tensor.properties["alignment"]
    apply_passes(module, passes.VerifyMemoryPlan())
    arena.properties["alignment"] = IntegerAttr(alignment // 2, 64)
    with pytest.raises(MemplanError, match=f"misaligned: it needs {alignment} bytes"):
        apply_passes(module, passes.VerifyMemoryPlan())


def test_buffer_without_a_wider_view_needs_no_padding():
    assert plan_program(PROGRAM.replace("VIEW", "")).plan.arena("1").bytes == 129


@pytest.mark.parametrize(("offset", "shift"), [(0, 0), (4, 4), (4, 0), (0, 4), (8, 2)])
@pytest.mark.parametrize("in_callee", [False, True])
def test_verifier_adds_byte_shift_to_offset(offset, shift, in_callee):
    def format_allocation(start):
        return f"""%raw = memory.alloc_tensor %arena[{start}] : memref<40xi8>
        %shift = arith.constant {shift} : index
        %v = memref.view %raw[%shift][] : memref<40xi8> to memref<4xf64>"""

    call = f"""%start = arith.constant {offset} : index
    func.call @inner(%arena, %start) : (!memory.storage, index) -> ()"""
    module = parse_shorthand(f"""
    func.func private @inner(%arena: !memory.storage, %start: index) {{
      {format_allocation("%start")}
      return
    }}
    func.func @main() {{
      %arena = memory.alloc_storage(64)
      {call if in_callee else format_allocation(offset)}
      return
    }}""")
    if (offset + shift) % 8 == 0:
        apply_passes(module, passes.VerifyMemoryPlan(leaks=False))
    else:
        with pytest.raises(MemplanError, match="misaligned"):
            apply_passes(module, passes.VerifyMemoryPlan(leaks=False))


@pytest.mark.parametrize("source", ["memref.alloca()", "memref.get_global @bytes"])
def test_unplanned_source_is_aligned_too(source):
    text = f"""memref.global "private" @bytes : memref<32xi8> = uninitialized
    func.func @main() {{
      constants
      %raw = {source} : memref<32xi8>
      %v = memref.view %raw[%c0][] : memref<32xi8> to memref<4xf64>
      return
    }}"""
    with pytest.raises(MemplanError, match="needs 8 bytes, but %raw is aligned to 1"):
        apply_passes(parse_shorthand(text), passes.VerifyMemoryPlan())
    assert "alignment = 8" in str(plan_program(text).module)


def test_viewed_buffer_does_not_reuse_less_aligned_donated_argument():
    result = plan_program("""func.func @main(%x: memref<64xi8> {memory.donated}, %out: !B) {
      constants
      %raw = new : memref<64xi8>
      %v = memref.view %raw[%c0][] : memref<64xi8> to !B
      fill 2.0 -> %v
      add %v, %v -> %out
      return
    }""")
    assert result.plan.arena_bytes == 64


def test_viewed_buffer_in_a_callee_runs():
    result = plan_program(
        """func.func private @inner(%out: !B) {
          constants
          %raw = new : memref<68xi8>
          %v = memref.view %raw[%c4][] : memref<68xi8> to !B
          fill 2.0 -> %v
          add %v, %v -> %out
          return
        }
        func.func @main(%x: memref<71xi8>, %out: !B) {
          %odd = new : memref<71xi8>
          memref.copy %x, %odd : memref<71xi8> to memref<71xi8>
          func.call @inner(%out) : (!B) -> ()
          memref.copy %odd, %x : memref<71xi8> to memref<71xi8>
          return
        }""",
        alignment=1,
    )
    assert result.plan.arena_bytes == 68 + 71
    arguments = np.ones(71, np.int8), np.zeros(16, np.float32)
    assert (result.run(*arguments, executors=EXECUTORS)[1] == 4).all()
