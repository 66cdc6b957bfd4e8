"""The runtime support functions that generated code calls besides libc's, as LLVM text.

A module is linked with only those that it references.
"""

import re

import llvmlite.binding as llvm

from memplan.codegen.float_mode import FLOAT_MODE_FUNCTIONS, GET_FLOAT_MODE
from memplan.codegen.python_calls import CALL_EXTERNAL, POLL, PYTHON_CALLS
from memplan.codegen.thread_pool import PAUSE_INSTRUCTIONS, RUN_PARALLEL, THREAD_POOL_FUNCTIONS
from memplan.target import Target

ALLOCATE = "memplan.allocate"
RELEASE = "memplan.release"

# INDEX stands for the index type. A block's header is {previous block, end of this one}.
_HEAP_FUNCTIONS = """
declare ptr @malloc(INDEX)
declare void @free(ptr)

define linkonce_odr hidden ptr @memplan.allocate(ptr %heap, INDEX %size, INDEX %alignment)
    noinline {
  %slack = add INDEX %alignment, 16
  %total = add INDEX %size, %slack
  %block = call ptr @malloc(INDEX %total)
  %missing = icmp eq ptr %block, null
  br i1 %missing, label %none, label %link
none:
  ret ptr null
link:
  %previous = load ptr, ptr %heap
  store ptr %previous, ptr %block
  store ptr %block, ptr %heap
  %end = getelementptr i8, ptr %block, INDEX %total
  %end.field = getelementptr ptr, ptr %block, i32 1
  store ptr %end, ptr %end.field
  %payload = getelementptr i8, ptr %block, i32 16
  %address = ptrtoint ptr %payload to INDEX
  %negated = sub INDEX 0, %address
  %padding = urem INDEX %negated, %alignment
  %aligned = getelementptr i8, ptr %payload, INDEX %padding
  ret ptr %aligned
}

; Searching from the latest block costs little, and makes a wrong free an error instead of a crash.
define linkonce_odr hidden i1 @memplan.release(ptr %heap, ptr %pointer) noinline {
entry:
  br label %next
next:
  %link = phi ptr [%heap, %entry], [%block, %test]
  %block = load ptr, ptr %link
  %exhausted = icmp eq ptr %block, null
  br i1 %exhausted, label %unknown, label %test
test:
  %end.field = getelementptr ptr, ptr %block, i32 1
  %end = load ptr, ptr %end.field
  %above = icmp ugt ptr %pointer, %block
  %below = icmp ult ptr %pointer, %end
  %inside = and i1 %above, %below
  br i1 %inside, label %unlink, label %next
unlink:
  %previous = load ptr, ptr %block
  store ptr %previous, ptr %link
  call void @free(ptr %block)
  ret i1 true
unknown:
  ret i1 false
}
"""

# LLVM calls these where the processor cannot convert f16, and few C libraries have them.
_F16_CONVERSION_FUNCTIONS = """
define weak hidden CONVENTION float @FROM_HALF(HALF %x) nounwind {
  %short = bitcast HALF %x to i16
  %bits = zext i16 %short to i32
  %magnitude = and i32 %bits, 32767
  %moved = shl i32 %magnitude, 13
  %tiny = bitcast i32 %moved to float
  %rebased = fmul float %tiny, 0x46F0000000000000 ; 2^112
  %finite = bitcast float %rebased to i32
  %special = or i32 %moved, 2139095040
  %is.special = icmp uge i32 %magnitude, 31744
  %unsigned = select i1 %is.special, i32 %special, i32 %finite
  %sign = and i32 %bits, 32768
  %top = shl i32 %sign, 16
  %signed = or i32 %unsigned, %top
  %result = bitcast i32 %signed to float
  ret float %result
}

; Adding 2^42 times the number's power of two leaves its 11 leading bits, rounded, at the bottom.
define weak hidden CONVENTION HALF @FROM_DOUBLE(double %x) nounwind {
  %absolute = call double @llvm.fabs.f64(double %x)
  %huge = fcmp uge double %absolute, 65536.0
  %magnitude = select i1 %huge, double 65536.0, double %absolute
  %bits = bitcast double %magnitude to i64
  %field = lshr i64 %bits, 52
  %denormal = icmp ult i64 %field, 1009
  %exponent = select i1 %denormal, i64 1009, i64 %field
  %raised = add i64 %exponent, 42
  %rounder.bits = shl i64 %raised, 52
  %rounder = bitcast i64 %rounder.bits to double
  %sum = fadd double %magnitude, %rounder
  %sum.bits = bitcast double %sum to i64
  %mantissa = trunc i64 %sum.bits to i16
  %steps = sub i64 %exponent, 1009
  %short.steps = trunc i64 %steps to i16
  %scale = shl i16 %short.steps, 10
  %number = add i16 %scale, %mantissa
  %nan = fcmp uno double %x, 0.0
  %unsigned = select i1 %nan, i16 32256, i16 %number
  %all = bitcast double %x to i64
  %negative = icmp slt i64 %all, 0
  %sign = select i1 %negative, i16 -32768, i16 0
  %signed = or i16 %unsigned, %sign
  %result = bitcast i16 %signed to HALF
  ret HALF %result
}

define weak hidden CONVENTION HALF @FROM_FLOAT(float %x) nounwind {
  %wide = fpext float %x to double
  %result = call CONVENTION HALF @FROM_DOUBLE(double %wide)
  ret HALF %result
}
"""

# The template's placeholders and their values for each ABI. Arm's run-time ABI passes all arguments
# in integer registers.
_F16_PLACEHOLDERS = ("FROM_HALF", "FROM_FLOAT", "FROM_DOUBLE", "HALF", "CONVENTION")
_COMPILER_RT = ("__extendhfsf2", "__truncsfhf2", "__truncdfhf2", "half", "")
_ARM_EABI = ("__aeabi_h2f", "__aeabi_f2h", "__aeabi_d2h", "i16", "arm_aapcscc")
_ARM_GNU = ("__gnu_h2f_ieee", "__gnu_f2h_ieee", "__aeabi_d2h", "i16", "arm_aapcscc")
HALF_CONVERSIONS = {*_COMPILER_RT[:3], *_ARM_EABI[:3], *_ARM_GNU[:3]}
"""The symbols that an object defines weakly, for LLVM's own calls."""


def select_support_modules(text: str, target: Target) -> list[str]:
    """Returns the support modules that the LLVM module `text` needs, instantiated for `target`."""
    parts = llvm.get_triple_parts(target.triple)
    f16_abi = _COMPILER_RT
    if parts.Arch in ("arm", "thumb"):
        f16_abi = _ARM_EABI if parts.Env.startswith("eabi") else _ARM_GNU
    # AArch64 has instructions for them, and Apple's systems have their own, with another ABI.
    lacks_f16_conversions = parts.Arch != "aarch64" and parts.ObjectFormat != "MachO"
    has_pool = f'declare i32 @"{RUN_PARALLEL}"' in text
    candidates = (
        (_HEAP_FUNCTIONS, ALLOCATE in text or RELEASE in text),
        (THREAD_POOL_FUNCTIONS, has_pool),
        (FLOAT_MODE_FUNCTIONS.get(parts.Arch, ""), has_pool or GET_FLOAT_MODE in text),
        (PYTHON_CALLS, has_pool or POLL in text or CALL_EXTERNAL in text),
        (_F16_CONVERSION_FUNCTIONS, lacks_f16_conversions and "half" in text),
    )
    substitutions = {
        "INDEX": f"i{8 * target.pointer_bytes}",
        "PAUSE": PAUSE_INSTRUCTIONS.get(parts.Arch, ""),
        **dict(zip(_F16_PLACEHOLDERS, f16_abi)),
    }
    pattern = re.compile("|".join(substitutions))
    return [
        pattern.sub(lambda match: substitutions[match[0]], template)
        for template, needed in candidates
        if needed
    ]
