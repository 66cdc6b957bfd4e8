"""Renders a plan as text for a terminal, and as JSON."""

import json
from dataclasses import asdict
from typing import Any

from memplan.plan import Arena, Plan
from memplan.report import figures

FORMAT_VERSION = 1
"""The JSON format's version. It increases when a key is removed or changes meaning, but not when
one is added.
"""
_MAX_TABLE_ROWS = 10
_MAX_BAR_WIDTH = 40


def render_text(plan: Plan) -> str:
    blocks = [
        block for arena in figures.list_arenas(plan) for block in _format_arena_blocks(plan, arena)
    ]
    if plan.traffic:
        title = f"The layers that transfer the most, of {len(plan.traffic):,}:"
        blocks.append(
            [title, *_align_columns(figures.build_traffic_table(plan)[: 1 + _MAX_TABLE_ROWS])]
        )
    if plan.tradeoff:
        blocks.append(
            [f"{figures.TRADEOFF_TITLE}:", *_align_columns(_build_tradeoff_bar_table(plan))]
        )
    if plan.unbounded:
        blocks.append(figures.format_bound_hints(plan))
    if plan.unplanned:
        title = f"Unplanned, so allocated at run time: {len(plan.unplanned)}"
        blocks.append([title, *_align_columns(figures.build_unplanned_table(plan))])
    return "\n".join("".join(f"{figures.escape_unprintable(line)}\n" for line in b) for b in blocks)


def _format_arena_blocks(plan: Plan, arena: Arena) -> list[list[str]]:
    """Returns the paragraphs of the report on `arena`, each as a list of lines."""
    totals = figures.format_totals(plan, arena)
    width = max(map(len, totals))
    blocks = [[f"{label:{width}}  {value}" for label, value in totals.items()]]
    if arena.peak_step is not None:
        live = plan.live_at(arena.peak_step, arena.space)
        lines = [f"The peak is at {figures.describe_step(plan, arena.peak_step)}. Live there:"]
        lines += _align_columns(figures.build_live_buffer_table(live[:_MAX_TABLE_ROWS]))
        if omitted_buffers := live[_MAX_TABLE_ROWS:]:
            size = figures.format_bytes(sum(buffer.size or 0 for buffer in omitted_buffers))
            lines.append(f"  and {len(omitted_buffers):,} more, of {size}")
        blocks += [lines, [figures.describe_peak_cause(plan, arena)]] if live else [lines]
    if layer_peaks := figures.compute_layer_peaks(plan, arena):
        title = f"The layers with the most bytes live, of {len(layer_peaks):,}:"
        blocks.append(
            [title, *_align_columns(figures.build_layer_table(layer_peaks[:_MAX_TABLE_ROWS]))]
        )
    return blocks


def _build_tradeoff_bar_table(plan: Plan) -> list[list[str]]:
    """Returns the trade-off table of `plan`, with a bar for each arena size as the second
    column.
    """
    sizes = [point.arena_bytes or 0 for point in plan.tradeoff]
    bars = ("#" * -(-_MAX_BAR_WIDTH * size // max(1, *sizes)) for size in sizes)
    return [
        [size, bar, *other_cells]
        for (size, *other_cells), bar in zip(figures.build_tradeoff_table(plan), ["", *bars])
    ]


def _align_columns(rows: list[list[str]]) -> list[str]:
    """Returns `rows` as indented lines. The first column is right-aligned, since it holds
    numbers.
    """
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(["", row[0].rjust(widths[0]), *map(str.ljust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def render_json(plan: Plan) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "arena_bytes": plan.arena_bytes,
        "lower_bound_bytes": plan.lower_bound_bytes,
        "bytes_without_reuse": plan.bytes_without_reuse,
        "peak": _serialize_peak(plan),
        "layers": [
            {
                "name": layer.name,
                "operator": layer.operator,
                "fused": layer.fused,
                "live_bytes": live,
            }
            for layer, live in figures.compute_layer_peaks(plan, plan.arena())
        ],
        **asdict(plan),
    }
    return json.dumps(document, indent=1) + "\n"


def _serialize_peak(plan: Plan) -> dict[str, Any] | None:
    if (step := plan.arena().peak_step) is None:
        return None
    op = asdict(plan.steps[step]) if plan.steps else {"op": None, "place": None, "layer": None}
    return {
        "step": step,
        **op,
        "buffers": [asdict(buffer) for buffer in plan.live_at(step)],
    }
