"""The numbers, sentences and tables that all report formats share."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

from memplan.packing import Buffer
from memplan.plan import HOST_SPACE, Arena, Layer, Plan, PlannedBuffer, UnplannedBuffer

_MAX_LISTED_NAMES = 3


def escape_unprintable(text: str) -> str:
    """Escapes the control characters in `text`, which a terminal would interpret and XML
    forbids.
    """
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def format_rounded_bytes(byte_count: float) -> str:
    """Returns `byte_count` in binary units, such as "1.5 KiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if byte_count < 1024:
            return f"{byte_count:.4g} {unit}"
        byte_count /= 1024
    return f"{byte_count:,.1f} TiB"


def format_bytes(byte_count: int | None) -> str:
    """Returns `byte_count` exactly, and from 1 KiB also rounded. None means a dynamic size."""
    if byte_count is None:
        return "known only at run time"
    return f"{byte_count:,} bytes" + (
        f" ({format_rounded_bytes(byte_count)})" if byte_count >= 1024 else ""
    )


def list_arenas(plan: Plan) -> list[Arena]:
    """Returns the arenas of `plan`, starting with the host's, even if that is empty."""
    return [plan.arena(), *(arena for arena in plan.arenas if arena.space != HOST_SPACE)]


def format_arena_title(arena: Arena) -> str:
    return "Arena" if arena.space == HOST_SPACE else f"Arena of {arena.space}"


def _collect_runtime_buffers(plan: Plan, arena: Arena) -> list[UnplannedBuffer]:
    """Returns the working buffers of the arena's space that are allocated outside the arena."""
    return [b for b in plan.unplanned if b.space == arena.space and not b.is_result]


def _describe_runtime_buffers(buffers: list[UnplannedBuffer]) -> str:
    count = f"{len(buffers):,} buffer{'s' * (len(buffers) > 1)}"
    if any(buffer.size is None for buffer in buffers):
        return f"{count}, whose size depends on data"
    return f"{count} of {format_rounded_bytes(sum(buffer.size or 0 for buffer in buffers))} in all"


def format_heading(plan: Plan, arena: Arena) -> str:
    """Returns the sizes of `arena` in one line, with what is allocated outside it at run time."""
    sizes = {
        format_arena_title(arena): arena.bytes,
        "lower bound": arena.lower_bound_bytes,
        "without reuse": arena.bytes_without_reuse,
    }
    parts = [
        f"{label} {'unbounded' if n is None else format_rounded_bytes(n)}"
        for label, n in sizes.items()
    ]
    if buffers := _collect_runtime_buffers(plan, arena):
        description = _describe_runtime_buffers(buffers)
        if arena.bytes == 0:
            return f"Allocated at run time: {description}"
        parts.append(f"also allocated at run time: {description}")
    return "  ·  ".join(parts)


def describe_scope(plan: Plan, arena: Arena) -> str:
    """Returns a sentence on what the arena's size leaves out, or nothing for a trace."""
    if arena.donated:
        return "This arena is the memory of a donated input."
    state = ", nor the state" * bool(plan.state_bytes)
    return f"The arena does not include inputs, results or weights{state}." * bool(plan.steps)


def format_totals(plan: Plan, arena: Arena) -> dict[str, str]:
    """Returns the rows of the summary table of `arena`, as formatted values by label."""
    count = sum(buffer.space == arena.space for buffer in plan.buffers)
    rows = {
        format_arena_title(arena): format_bytes(arena.bytes),
        "Lower bound": format_bytes(arena.lower_bound_bytes),
        "Without reuse": f"{format_bytes(arena.bytes_without_reuse)}, in {count:,} buffers",
    }
    if buffers := _collect_runtime_buffers(plan, arena):
        if arena.bytes == 0:
            rows = {format_arena_title(arena): "none"}
        rows["Allocated at run time"] = _describe_runtime_buffers(buffers)
    if arena.kept_bytes:
        rows["Kept past last use"] = format_bytes(arena.kept_bytes)
    if arena.space == HOST_SPACE and plan.steps:
        rows["Weights"] = format_bytes(plan.weight_bytes)
    if arena.space == HOST_SPACE and plan.state_bytes:
        rows["State"] = format_bytes(plan.state_bytes)
    if arena.space == HOST_SPACE and plan.traffic:
        rows["Transferred"] = format_bytes(plan.transferred_bytes)
    return rows


def describe_step(plan: Plan, step: int) -> str:
    if not 0 <= step < len(plan.steps):
        return f"step {step}"
    op, location, layer = plan.steps[step].op, plan.steps[step].place, plan.steps[step].layer
    return f"step {step}, {layer or op}" + (f" at {location}" if location and not layer else "")


def describe_peak_cause(plan: Plan, arena: Arena) -> str:
    """Returns a sentence that names the largest buffers that together exceed half of `arena`'s
    peak, up to three, and their live ranges.
    """
    live = plan.live_at(arena.peak_step or 0, arena.space)
    live_total = sum(buffer.size or 0 for buffer in live) or 1
    cumulative_sizes = accumulate(buffer.size or 0 for buffer in live)
    largest_buffers = live[
        : min(
            1 + sum(2 * cumulative_size <= live_total for cumulative_size in cumulative_sizes),
            _MAX_LISTED_NAMES,
        )
    ]

    def describe_buffer(buffer: PlannedBuffer) -> str:
        layer_names = [layer.name for layer in (buffer.first_layer, buffer.last_layer) if layer]
        live_range = f"from step {buffer.lower} to step {buffer.upper - 1}"
        if len(layer_names) == 2:
            live_range = (
                f"within {layer_names[0]}"
                if layer_names[0] == layer_names[1]
                else f"from {layer_names[0]} to {layer_names[1]}"
            )
        return (
            f"{buffer.name} ({(buffer.size or 0) / live_total:.0%} of it), which lives {live_range}"
        )

    return f"The peak is held up by {', and by '.join(map(describe_buffer, largest_buffers))}."


def compute_layer_peaks(plan: Plan, arena: Arena) -> list[tuple[Layer, int]]:
    """Returns each layer with the maximum bytes live in `arena` while it runs, the largest
    first.
    """
    if arena.peak_step is None:
        return []
    changes = compute_live_bytes(buffer for buffer in plan.buffers if buffer.space == arena.space)
    peaks: dict[tuple[str, str], tuple[Layer, int]] = {}
    live = 0
    for step_index, step in enumerate(plan.steps):
        live = changes.get(step_index, live)
        if layer := step.layer:
            recorded_layer, max_live = peaks.get((layer.name, layer.operator), (layer, 0))
            most_fused_layer = max(
                recorded_layer, layer, key=lambda candidate: len(candidate.fused)
            )
            peaks[layer.name, layer.operator] = most_fused_layer, max(max_live, live)
    return sorted(peaks.values(), key=lambda peak: -peak[1])


def build_layer_table(layer_peaks: Iterable[tuple[Layer, int]]) -> list[list[str]]:
    rows = [["bytes live", "layer", "operator", "fused with"]]
    for layer, live in layer_peaks:
        fused_names = [
            *layer.fused[:_MAX_LISTED_NAMES],
            *["…"] * (len(layer.fused) > _MAX_LISTED_NAMES),
        ]
        rows.append([_format_size(live), layer.name, layer.operator, ", ".join(fused_names)])
    return _drop_empty_columns(rows)


def build_traffic_table(plan: Plan) -> list[list[str]]:
    rows = [["bytes moved", "layer", "place"]]
    for transfer in sorted(
        plan.traffic, key=lambda transfer: (transfer.bytes is not None, -(transfer.bytes or 0))
    ):
        rows.append(
            [
                _format_size(transfer.bytes),
                str(transfer.layer or ""),
                "" if transfer.layer else transfer.place or "",
            ]
        )
    return _drop_empty_columns(rows)


TRADEOFF_TITLE = "Memory against time, which is estimated and not measured"


def build_tradeoff_table(plan: Plan) -> list[list[str]]:
    rows = [["arena", "time", "with"]]
    rows += [
        [_format_size(p.arena_bytes), f"{p.extra_time:+.1%}", p.flag or "the default"]
        for p in plan.tradeoff
    ]
    return rows


def format_bound_hints(plan: Plan) -> list[str]:
    """Returns, for each unbounded dimension of `plan`, a line that names the flag that
    bounds it.
    """
    return [f"{dimension} has no bound: add {dimension.flag}" for dimension in plan.unbounded]


def build_live_buffer_table(buffers: Iterable[PlannedBuffer]) -> list[list[str]]:
    rows = [["bytes", "buffer", "type", "steps", "layer", "place", "kept because"]]
    for b in buffers:
        origin = [str(b.first_layer), ""] if b.first_layer else ["", b.place or ""]
        rows.append(
            [_format_size(b.size), b.name, b.type, f"[{b.lower}, {b.upper})", *origin, b.kept or ""]
        )
    return _drop_empty_columns(rows)


def build_unplanned_table(plan: Plan) -> list[list[str]]:
    rows = [["bytes", "buffer", "type", "place", "reason"]]
    rows += [
        [_format_size(b.size), b.name, b.type, b.place or "", b.reason] for b in plan.unplanned
    ]
    return _drop_empty_columns(rows)


def _format_size(size: int | None) -> str:
    return "?" if size is None else f"{size:,}"


def _drop_empty_columns(rows: list[list[str]]) -> list[list[str]]:
    """Returns `rows`, the first of which is the header, escaped and without columns that have no
    values.
    """
    columns = [column for column in zip(*rows) if any(column[1:])]
    return [list(map(escape_unprintable, row)) for row in zip(*columns)]


def compute_live_intervals(buffer: PlannedBuffer) -> Iterable[tuple[int, int]]:
    """Returns the half-open step intervals in which `buffer` is live, without its gaps."""
    return Buffer(0, buffer.lower, buffer.upper, gaps=buffer.gaps).spans()


def compute_live_bytes(buffers: Iterable[PlannedBuffer]) -> dict[int, int]:
    """Returns the total live bytes of `buffers` at each step where it changes, in step order."""
    change = Counter[int]()
    for buffer in buffers:
        for lower, upper in compute_live_intervals(buffer):
            change[lower] += buffer.size or 0
            change[upper] -= buffer.size or 0
    steps = sorted(change)
    return dict(zip(steps, accumulate(change[step] for step in steps)))
