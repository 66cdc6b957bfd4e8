"""The functions through which generated code calls the Python interpreter, as LLVM text.

An exception cannot cross native frames, so it is stored in `abi.EXCEPTION` while they return.
Objects from `memplan build` contain none of these functions.
"""

from memplan.codegen import abi

POLL = "memplan.poll"
"""`i1 (ptr context)` runs Python's pending signal handlers. True means to abort the call."""
POLL_CONVENTION = "preserve_mostcc"
"""The callee saves the integer registers, so a loop that may poll spills none of them."""
CALL_EXTERNAL = "memplan.call_external"
"""`i32 (ptr context, ptr slots, ptr name)` calls a Python external, and returns 0 on success."""

_SIGNAL_CHECK_INTERVAL_NS = 100_000_000
_CLOCK_MONOTONIC_COARSE = 6

# No native signal handler is installed, so the program's own handlers work as they do elsewhere.
# Only the main thread runs them, and only once in each interval, since that needs the GIL. The
# first poll starts the interval, so a short call never takes the GIL. A worker only reads the
# exception.
PYTHON_CALLS = f"""
declare i64 @pthread_self()
declare i32 @clock_gettime(i32, ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare ptr @PyErr_GetRaisedException()
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_DecRef(ptr)

@memplan.argument_format = internal constant [4 x i8] c"snn\\00"

define internal void @memplan.store_exception(ptr %context) nounwind {{
  %exception = call ptr @PyErr_GetRaisedException()
  %exception.field = getelementptr i64, ptr %context, i32 {abi.EXCEPTION}
  store atomic ptr %exception, ptr %exception.field monotonic, align 8
  ret void
}}

define linkonce_odr hidden {POLL_CONVENTION} i1 @{POLL}(ptr %context) noinline nounwind {{
entry:
  %time = alloca [2 x i64]
  %exception.field = getelementptr i64, ptr %context, i32 {abi.EXCEPTION}
  %exception = load atomic ptr, ptr %exception.field monotonic, align 8
  %has_exception = icmp ne ptr %exception, null
  br i1 %has_exception, label %abort, label %check_thread
check_thread:
  %main_thread.field = getelementptr i64, ptr %context, i32 {abi.MAIN_THREAD}
  %main_thread.address = load ptr, ptr %main_thread.field
  %main_thread = load i64, ptr %main_thread.address
  %thread = call i64 @pthread_self()
  %is_main_thread = icmp eq i64 %thread, %main_thread
  br i1 %is_main_thread, label %check_deadline, label %resume
check_deadline:
  call i32 @clock_gettime(i32 {_CLOCK_MONOTONIC_COARSE}, ptr %time)
  %seconds = load i64, ptr %time
  %nanoseconds.field = getelementptr i64, ptr %time, i32 1
  %nanoseconds = load i64, ptr %nanoseconds.field
  %scaled_seconds = mul i64 %seconds, 1000000000
  %now = add i64 %scaled_seconds, %nanoseconds
  %deadline.field = getelementptr i64, ptr %context, i32 {abi.SIGNAL_DEADLINE}
  %deadline = load i64, ptr %deadline.field
  %is_due = icmp sge i64 %now, %deadline
  br i1 %is_due, label %set_deadline, label %resume
set_deadline:
  %next_deadline = add i64 %now, {_SIGNAL_CHECK_INTERVAL_NS}
  store i64 %next_deadline, ptr %deadline.field
  %is_first_poll = icmp eq i64 %deadline, 0
  br i1 %is_first_poll, label %resume, label %run_handlers
run_handlers:
  %gil_state = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  %has_raised = icmp ne i32 %status, 0
  br i1 %has_raised, label %store_exception, label %release_gil
store_exception:
  call void @memplan.store_exception(ptr %context)
  br label %release_gil
release_gil:
  call void @PyGILState_Release(i32 %gil_state)
  ret i1 %has_raised
abort:
  ret i1 true
resume:
  ret i1 false
}}

; A ctypes callback would discard a KeyboardInterrupt that is raised before its `try` block.
define linkonce_odr hidden i32 @{CALL_EXTERNAL}(ptr %context, ptr %slots, ptr %name)
    noinline nounwind {{
entry:
  %exception.field = getelementptr i64, ptr %context, i32 {abi.EXCEPTION}
  %exception = load atomic ptr, ptr %exception.field monotonic, align 8
  %has_exception = icmp ne ptr %exception, null
  br i1 %has_exception, label %abort, label %call
abort:
  ret i32 1
call:
  %dispatcher.field = getelementptr i64, ptr %context, i32 {abi.DISPATCHER}
  %dispatcher = load ptr, ptr %dispatcher.field
  %gil_state = call i32 @PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
      ptr %dispatcher, ptr @memplan.argument_format, ptr %name, ptr %context, ptr %slots)
  %has_raised = icmp eq ptr %result, null
  br i1 %has_raised, label %store_exception, label %release_gil
store_exception:
  call void @memplan.store_exception(ptr %context)
  br label %release_gil
release_gil:
  call void @Py_DecRef(ptr %result)
  call void @PyGILState_Release(i32 %gil_state)
  %status = zext i1 %has_raised to i32
  ret i32 %status
}}
"""
