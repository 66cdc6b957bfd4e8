"""Reads and sets a thread's floating-point mode, as LLVM text, so that workers use the caller's.

The mode is the rounding direction and the treatment of subnormals, without the exception flags.
"""

GET_FLOAT_MODE, SET_FLOAT_MODE = "memplan.get_float_mode", "memplan.set_float_mode"

_GETTER = f"define linkonce_odr hidden i64 @{GET_FLOAT_MODE}() alwaysinline nounwind"
_SETTER = f"define linkonce_odr hidden void @{SET_FLOAT_MODE}(i64 %mode) alwaysinline nounwind"

FLOAT_MODE_FUNCTIONS = {
    "x86_64": f"""
{_GETTER} {{
  %address = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %address)
  %mxcsr = load i32, ptr %address
  %control_bits = and i32 %mxcsr, -64
  %mode = zext i32 %control_bits to i64
  ret i64 %mode
}}

{_SETTER} {{
  %address = alloca i32
  %mxcsr = trunc i64 %mode to i32
  store i32 %mxcsr, ptr %address
  call void @llvm.x86.sse.ldmxcsr(ptr %address)
  ret void
}}
""",
    "aarch64": f"""
{_GETTER} {{
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}}

{_SETTER} {{
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}}
""",
}
"""By architecture."""
