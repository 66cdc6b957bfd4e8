"""The thread pool of `runtime.pool`, as LLVM text. INDEX is a placeholder for the index type."""

from memplan.codegen import abi
from memplan.codegen.float_mode import GET_FLOAT_MODE, SET_FLOAT_MODE
from memplan.codegen.python_calls import POLL, POLL_CONVENTION

RUN_PARALLEL = "memplan.share"
"""`i32 (ptr pool, ptr kernel, ptr arguments)` runs all partitions of a kernel. The pool may be
null.
"""

_SPINS_BEFORE_STEALING = 128
_SPINS_BEFORE_YIELDING = 1000
_SPINS_BEFORE_SLEEPING = 2000

# The caller's record holds the partition count. The caller posts each job with the next even
# ticket. The thread that advances the claim word to that ticket runs the partition, and then sets
# `finished` to the ticket. After `spin_limit` spins the caller steals a partition that no worker
# has claimed, so it never waits for a worker that is asleep or could not be started.
#
# A cache line takes 50 to 250 ns to move between cores, which is much of a small kernel's time. So
# the job, the claim and the outcome have a line each, and the claim's stays in the worker's cache.
THREAD_POOL_FUNCTIONS = f"""
%Job = type {{ i64, i32, i32, ptr, ptr, INDEX, INDEX, i64 }}
; ticket, asleep, spin_limit, kernel, arguments, part, parts, floating-point mode
%Outcome = type {{ i64, i32 }}
; finished, status
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()
declare {POLL_CONVENTION} i1 @{POLL}(ptr)
declare i64 @{GET_FLOAT_MODE}()
declare void @{SET_FLOAT_MODE}(i64)

define internal i1 @try_run_job(ptr %record, i64 %ticket) {{
  %claim = getelementptr i8, ptr %record, i32 {abi.CLAIM_OFFSET}
  %previous = sub i64 %ticket, 2
  %exchange = cmpxchg ptr %claim, i64 %previous, i64 %ticket monotonic monotonic
  %claimed = extractvalue {{ i64, i1 }} %exchange, 1
  br i1 %claimed, label %run, label %done
run:
  %kernel.field = getelementptr %Job, ptr %record, i32 0, i32 3
  %kernel = load ptr, ptr %kernel.field
  %arguments.field = getelementptr %Job, ptr %record, i32 0, i32 4
  %arguments = load ptr, ptr %arguments.field
  %part.field = getelementptr %Job, ptr %record, i32 0, i32 5
  %part = load INDEX, ptr %part.field
  %parts.field = getelementptr %Job, ptr %record, i32 0, i32 6
  %parts = load INDEX, ptr %parts.field
  %mode.field = getelementptr %Job, ptr %record, i32 0, i32 7
  %mode = load i64, ptr %mode.field
  %thread_mode = call i64 @{GET_FLOAT_MODE}()
  %is_same_mode = icmp eq i64 %mode, %thread_mode
  br i1 %is_same_mode, label %call_kernel, label %set_mode
set_mode:
  call void @{SET_FLOAT_MODE}(i64 %mode)
  br label %call_kernel
call_kernel:
  %status = call i32 %kernel(ptr %arguments, INDEX %part, INDEX %parts)
  %outcome = getelementptr i8, ptr %record, i32 {abi.OUTCOME_OFFSET}
  %status.field = getelementptr %Outcome, ptr %outcome, i32 0, i32 1
  store i32 %status, ptr %status.field
  store atomic i64 %ticket, ptr %outcome release, align 8
  br label %done
done:
  ret i1 %claimed
}}

; After the first spins, yield the core: there may be more threads than cores.
define internal void @relax(i32 %spins) {{
  %long = icmp ugt i32 %spins, {_SPINS_BEFORE_YIELDING}
  br i1 %long, label %yield, label %pause
yield:
  call i32 @sched_yield()
  ret void
pause:
  PAUSE
  ret void
}}

define ptr @{abi.WORKER}(ptr %record) {{
entry:
  %asleep = getelementptr %Job, ptr %record, i32 0, i32 1
  %mutex = getelementptr i8, ptr %record, i32 {abi.MUTEX_OFFSET}
  %condition = getelementptr i8, ptr %record, i32 {abi.CONDITION_OFFSET}
  br label %poll
poll:
  %spins = phi i32 [0, %entry], [0, %work], [%spins.next, %spin], [0, %awake]
  %seen = phi i64 [0, %entry], [%ticket, %work], [%seen, %spin], [%seen, %awake]
  %ticket = load atomic i64, ptr %record acquire, align 8
  %unchanged = icmp eq i64 %ticket, %seen
  br i1 %unchanged, label %spin, label %changed
changed:
  %stopped = icmp eq i64 %ticket, {abi.STOP_TICKET}
  br i1 %stopped, label %stop, label %work
work:
  call i1 @try_run_job(ptr %record, i64 %ticket)
  br label %poll
spin:
  call void @relax(i32 %spins)
  %spins.next = add i32 %spins, 1
  %keeps_spinning = icmp ult i32 %spins.next, {_SPINS_BEFORE_SLEEPING}
  br i1 %keeps_spinning, label %poll, label %prepare_sleep
prepare_sleep:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 1, ptr %asleep seq_cst, align 4
  %latest_ticket = load atomic i64, ptr %record seq_cst, align 8
  %has_job = icmp ne i64 %latest_ticket, %seen
  br i1 %has_job, label %awake, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %awake
awake:
  store atomic i32 0, ptr %asleep seq_cst, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %poll
stop:
  ret ptr null
}}

define internal void @post(
    ptr %record, ptr %kernel, ptr %arguments, INDEX %part, INDEX %parts, i64 %mode) {{
  %last = load atomic i64, ptr %record monotonic, align 8
  %ticket = add i64 %last, 2
  %kernel.field = getelementptr %Job, ptr %record, i32 0, i32 3
  store ptr %kernel, ptr %kernel.field
  %arguments.field = getelementptr %Job, ptr %record, i32 0, i32 4
  store ptr %arguments, ptr %arguments.field
  %part.field = getelementptr %Job, ptr %record, i32 0, i32 5
  store INDEX %part, ptr %part.field
  %parts.field = getelementptr %Job, ptr %record, i32 0, i32 6
  store INDEX %parts, ptr %parts.field
  %mode.field = getelementptr %Job, ptr %record, i32 0, i32 7
  store i64 %mode, ptr %mode.field
  store atomic i64 %ticket, ptr %record seq_cst, align 8
  %asleep = getelementptr %Job, ptr %record, i32 0, i32 1
  %flag = load atomic i32, ptr %asleep seq_cst, align 4
  %slept = icmp ne i32 %flag, 0
  br i1 %slept, label %wake, label %done
wake:
  %mutex = getelementptr i8, ptr %record, i32 {abi.MUTEX_OFFSET}
  %condition = getelementptr i8, ptr %record, i32 {abi.CONDITION_OFFSET}
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 0, ptr %asleep seq_cst, align 4
  call i32 @pthread_cond_signal(ptr %condition)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %done
done:
  ret void
}}

; The spin limit is 0 for a worker whose previous partition was stolen.
define internal i32 @collect(ptr %record, ptr %pool) {{
entry:
  %ticket = load atomic i64, ptr %record monotonic, align 8
  %spin_limit.field = getelementptr %Job, ptr %record, i32 0, i32 2
  %spin_limit = load i32, ptr %spin_limit.field
  %outcome = getelementptr i8, ptr %record, i32 {abi.OUTCOME_OFFSET}
  br label %poll
poll:
  %spins = phi i32 [0, %entry], [%spins.next, %spin], [%spins.next, %poll_signals]
  %finished = load atomic i64, ptr %outcome acquire, align 8
  %is_finished = icmp eq i64 %finished, %ticket
  br i1 %is_finished, label %by_worker, label %unfinished
unfinished:
  %is_late = icmp eq i32 %spins, %spin_limit
  br i1 %is_late, label %steal, label %spin
steal:
  %is_stolen = call i1 @try_run_job(ptr %record, i64 %ticket)
  br i1 %is_stolen, label %done, label %spin
spin:
  call void @relax(i32 %spins)
  %spins.next = add i32 %spins, 1
  %is_long_wait = icmp ugt i32 %spins, {_SPINS_BEFORE_YIELDING}
  br i1 %is_long_wait, label %poll_signals, label %poll
; If a handler raises, the worker's next poll aborts its partition.
poll_signals:
  %context.field = getelementptr i8, ptr %pool, i32 {abi.POOL_CONTEXT_OFFSET}
  %context = load ptr, ptr %context.field
  call {POLL_CONVENTION} i1 @{POLL}(ptr %context)
  br label %poll
by_worker:
  br label %done
done:
  %next = phi i32 [0, %steal], [{_SPINS_BEFORE_STEALING}, %by_worker]
  %is_same = icmp eq i32 %next, %spin_limit
  br i1 %is_same, label %leave, label %change
change:
  store i32 %next, ptr %spin_limit.field
  br label %leave
leave:
  %status.field = getelementptr %Outcome, ptr %outcome, i32 0, i32 1
  %status = load i32, ptr %status.field
  ret i32 %status
}}

define i32 @{RUN_PARALLEL}(ptr %pool, ptr %kernel, ptr %arguments) {{
entry:
  %absent = icmp eq ptr %pool, null
  br i1 %absent, label %run_serial, label %start
run_serial:
  %serial.status = call i32 %kernel(ptr %arguments, INDEX 0, INDEX 1)
  ret i32 %serial.status
start:
  %parts = load INDEX, ptr %pool
  %mode = call i64 @{GET_FLOAT_MODE}()
  br label %post
post:
  %part = phi INDEX [1, %start], [%part.next, %post]
  %record = getelementptr [{abi.POOL_RECORD_BYTES} x i8], ptr %pool, INDEX %part
  call void @post(ptr %record, ptr %kernel, ptr %arguments, INDEX %part, INDEX %parts, i64 %mode)
  %part.next = add INDEX %part, 1
  %unposted = icmp ult INDEX %part.next, %parts
  br i1 %unposted, label %post, label %run_local
run_local:
  %local.status = call i32 %kernel(ptr %arguments, INDEX 0, INDEX %parts)
  br label %collect
collect:
  %other = phi INDEX [1, %run_local], [%other.next, %collect]
  %status = phi i32 [%local.status, %run_local], [%first.failure, %collect]
  %other.record = getelementptr [{abi.POOL_RECORD_BYTES} x i8], ptr %pool, INDEX %other
  %other.status = call i32 @collect(ptr %other.record, ptr %pool)
  %has_succeeded = icmp eq i32 %status, 0
  %first.failure = select i1 %has_succeeded, i32 %other.status, i32 %status
  %other.next = add INDEX %other, 1
  %uncollected = icmp ult INDEX %other.next, %parts
  br i1 %uncollected, label %collect, label %done
done:
  ret i32 %first.failure
}}
"""

PAUSE_INSTRUCTIONS = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.hint(i32 1)",
}
