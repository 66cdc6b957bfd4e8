"""Structurally matches the body of an original statement with that of a rewritten one."""

from dataclasses import dataclass, field

from memplan.passes.checking.validate_rewrites import forms
from memplan.passes.checking.validate_rewrites.forms import AffineForm
from memplan.passes.checking.validate_rewrites.program import Node, Operand, Statement, walk_nodes
from memplan.passes.checking.validate_rewrites.values import NodeEvaluator

_REASSOCIABLE_OPS = {"addf", "mulf", "addi", "muli", "andi", "ori", "xori"} | {
    extremum + kind for extremum in ("min", "max") for kind in ("imumf", "numf", "si", "ui")
}


@dataclass
class Pairing:
    """The (old, new) pairs of leaves that must be equal for two bodies to be equivalent."""

    reads: dict[tuple[Operand, Operand], None] = field(default_factory=dict)
    scalars: list[tuple[Node, Node]] = field(default_factory=list)
    indices: list[tuple[Node, Node]] = field(default_factory=list)


def match_statements(old: Statement, new: Statement) -> Pairing | None:
    """Returns the pairing of the leaves of `old` and `new`, or None if their bodies differ in
    structure.
    """
    shapes = [(s.loop_count, s.reductions, len(s.results)) for s in (old, new)]
    if shapes[0] != shapes[1] or old.reductions & old.declared_reductions - new.declared_reductions:
        return None
    roots = list(zip(old.results, new.results))
    if len(old.assertions) == len(new.assertions):
        roots += zip(old.assertions, new.assertions)
    elif len(old.assertions) > len(new.assertions) > 0:
        # Two assertions are merged when their operands become the same value.
        for check in old.assertions:
            matches = (
                candidate for candidate in new.assertions if _match_nodes([(check, candidate)])
            )
            roots.append((check, next(matches, new.assertions[0])))
    else:
        return None
    pairing = _match_nodes(roots)
    if pairing is None or not old.reductions:
        return pairing
    # In a reduction, a read of an output is the accumulator, so it must match the same output.
    carried = dict(zip(old.outputs, new.outputs))
    agree = (carried.get(a) == (b if b in new.outputs else None) for a, b in pairing.reads)  # pyright: ignore
    return pairing if all(agree) else None


def _match_nodes(pending: list[tuple[Node, Node]]) -> Pairing | None:
    """Matches the (old, new) node pairs in `pending` recursively. Returns None on a mismatch."""
    pairing, seen = Pairing(), set()
    while pending:
        if (node_pair := pending.pop()) in seen:
            continue
        seen.add(node_pair)
        a, b = node_pair
        if not a.varies_by_element and not b.varies_by_element:
            pairing.scalars += [node_pair] * (a is not b)
        elif a.is_affine and b.is_affine:
            pairing.indices.append(node_pair)
        elif a.kind == b.kind == "element":
            pairing.reads[a.data, b.data] = None
        elif (a.kind, a.data, len(a.operands)) != (b.kind, b.data, len(b.operands)):
            return None
        elif a.kind == "load":
            pairing.reads[a.operands[0], b.operands[0]] = None
            pending += zip(a.operands[1:], b.operands[1:])
        else:
            pending += zip(a.operands, b.operands)
    return pairing


def evaluate_affine_node(node: Node, values: NodeEvaluator, loops: forms.AffineForms) -> AffineForm:
    """Returns the affine `node` as a form, with `loops` substituted for the loop indices."""
    results: dict[Node, AffineForm] = {}
    pending = [node]
    while pending:
        top = pending.pop()
        if not top.varies_by_element:
            results[top] = AffineForm(values[top])
        elif top.kind == "loop":
            results[top] = loops[top.data]
        elif missing := [operand for operand in top.operands if operand not in results]:
            pending += [top, *missing]
        else:
            results[top] = forms.combine(top.kind, *(results[operand] for operand in top.operands))
    return results[node]


def can_tile_reduction(statement: Statement, loop: int) -> bool:
    """Returns whether tiling the reduction loop `loop` preserves the result of `statement`.

    Tiling any but the outermost reduction loop reorders the terms, which requires a reassociable
    combiner.
    """
    if loop == min(statement.reductions):
        return True
    result, accumulator = statement.results[0], statement.outputs[0]
    name = result.data.spec.name if result.kind == "scalar" else result.kind
    if len(statement.results) > 1 or name not in {*_REASSOCIABLE_OPS, "add", "mul", "min", "max"}:
        return False

    def is_accumulator(node: Node) -> bool:
        return node.kind == "element" and node.data == accumulator

    terms = [operand for operand in result.operands if not is_accumulator(operand)]
    return len(terms) == 1 and not any(
        map(is_accumulator, walk_nodes([*terms, *statement.assertions]))
    )
