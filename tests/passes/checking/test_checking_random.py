"""Mutates valid plans at random. The verifier must reject every mutation that breaks a run."""

from collections import Counter
from random import Random

from support.agreement import Oracle, generate_program
from support.plans import apply_passes
from xdsl.context import Context
from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.rewriter import InsertPoint, Rewriter

from memplan import MemplanError, passes
from memplan.dialects.memory import AllocStorageOp, AllocTensorOp, KillObjectOp
from memplan.runtime.debug import interpret


def pick_op(module, op_class, random, predicate=lambda op: True):
    ops = [op for op in module.walk() if isinstance(op, op_class) and predicate(op)]
    return random.choice(ops) if ops else None


def move_tensor(module, random):
    if (op := pick_op(module, AllocTensorOp, random)) is None:
        return False
    other = pick_op(
        module, AllocTensorOp, random, lambda candidate: candidate.storage is op.storage
    )
    moved = AllocTensorOp(op.storage, other.offset, op.tensor.type, op.dynamic_sizes)
    Rewriter.replace_op(op, moved)
    return True


def shrink_storage(module, random):
    if op := pick_op(module, AllocStorageOp, random, lambda candidate: candidate.static_size):
        op.static_size = IntegerAttr(op.size // 2, i64)
    return op


def drop_kill(module, random):
    if op := pick_op(module, KillObjectOp, random):
        Rewriter.erase_op(op)
    return op


def insert_duplicate_kill(module, random):
    if op := pick_op(module, KillObjectOp, random):
        Rewriter.insert_op(op.clone(), InsertPoint.before(op.parent.last_op))
    return op


def move_kill_earlier(module, random):
    if op := pick_op(module, KillObjectOp, random, lambda candidate: candidate.prev_op):
        earlier = op.prev_op
        op.detach()
        Rewriter.insert_op(op, InsertPoint.before(earlier))
    return op


MUTATIONS = (
    *[move_tensor] * 4,
    shrink_storage,
    drop_kill,
    insert_duplicate_kill,
    move_kill_earlier,
)


def raises_error(action):
    try:
        action()
    except MemplanError, AssertionError:
        return True
    return False


def iter_harmful_mutations(family, seed):
    """Yields each mutation that breaks the generated program, and asserts that it is rejected."""
    oracle, random = Oracle(generate_program(family, seed)), Random(seed)
    pipeline = passes.MemplanPipeline(stream=False)
    valid = apply_passes(
        oracle.module.clone(), *pipeline.create_buffer_passes(), *pipeline.create_planning_passes()
    )
    for mutate in MUTATIONS:
        if not mutate(mutant := valid.clone(), random):
            continue
        if raises_error(
            lambda m=mutant: oracle.compare(lambda *arguments: interpret(m, "main", arguments))
        ):
            is_rejected = raises_error(
                lambda m=mutant: passes.VerifyMemoryPlan().apply(Context(), m)
            )
            assert is_rejected, f"{mutate.__name__} on {family} {seed} was accepted:\n{mutant}"
            yield mutate


def test_every_harmful_mutation_is_rejected():
    families = ("tensor", "memref")
    counts = Counter(
        c for seed in range(7) for family in families for c in iter_harmful_mutations(family, seed)
    )
    assert set(counts) == set(MUTATIONS)
