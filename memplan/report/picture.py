"""Draws a plan over time and offset as SVG. The page embeds the same elements.

Axes and labels use percentages, so a chart fits a container of any width.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from itertools import pairwise

from memplan.plan import Arena, Plan, PlannedBuffer
from memplan.report import figures

_ROW_WIDTH, _ROW_HEIGHT = 1120, 490
_LEFT_MARGIN, _TOP_MARGIN = 80, 76
_PLOT_WIDTH, PLOT_HEIGHT = 1000, 370
_TICK_FRACTIONS = (0, 0.25, 0.5, 0.75, 1)
_SHADE_COUNT = 4
_LINE_HEIGHT = 15


def escape_markup(text: str) -> str:
    return escape(figures.escape_unprintable(text))


def read_asset(name: str) -> str:
    return files("memplan.report").joinpath(name).read_text("utf-8")


def render_svg(plan: Plan) -> str:
    """Returns a standalone picture: the trade-off, if any, and a chart for each arena."""
    rows = [([figures.TRADEOFF_TITLE], draw_tradeoff(plan))] if plan.tradeoff else []
    for arena in figures.list_arenas(plan):
        chart = ArenaChart(plan, arena)
        title, scope = figures.format_heading(plan, arena), figures.describe_scope(plan, arena)
        captions = [escape_markup(title), scope, chart.format_legend("tspan")]
        rows.append((captions, chart.draw()))
    height = _ROW_HEIGHT * len(rows)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" class="plan" '
        f'viewBox="0 0 {_ROW_WIDTH} {height}">',
        f"<style>{read_asset('picture.css')}</style>",
        f'<rect width="{_ROW_WIDTH}" height="{height}" fill="white"/>',
    ]
    for row_index, ((title, *captions), elements) in enumerate(rows):
        lines.append(
            f'<svg x="{_LEFT_MARGIN}" y="{row_index * _ROW_HEIGHT + _TOP_MARGIN}" '
            f'width="{_PLOT_WIDTH}" height="{PLOT_HEIGHT}" overflow="visible">'
        )
        lines.append(f'<text class="title" y="-54">{title}</text>')
        lines += [f'<text y="{y}">{caption}</text>' for y, caption in zip((-33, -12), captions)]
        lines += [*elements, "</svg>"]
    return "\n".join([*lines, "</svg>\n"])


def _draw_axes(x_labels: Iterable[str], y_labels: Iterable[str], x_title: str) -> Iterator[str]:
    for fraction, x_label, y_label in zip(_TICK_FRACTIONS, x_labels, y_labels):
        yield (
            f'<text class="step" x="{fraction:.0%}" y="{PLOT_HEIGHT + 18}">{x_label}</text>'
            f'<text class="address" x="-8" y="{(1 - fraction) * PLOT_HEIGHT + 4}">{y_label}</text>'
        )
    yield f'<text class="axis" x="50%" y="{PLOT_HEIGHT + 36}">{x_title}</text>'
    yield '<rect class="frame" width="100%" height="100%"/>'


def draw_tradeoff(plan: Plan) -> Iterator[str]:
    """Yields the curve of time over arena size. Each point is labelled with its flag."""
    points = [point for point in plan.tradeoff if point.arena_bytes is not None]
    max_bytes = max([1, *(point.arena_bytes or 0 for point in points)])
    max_time = max([0.01, *(point.extra_time for point in points)])
    yield from _draw_axes(
        (figures.format_rounded_bytes(round(max_bytes * fraction)) for fraction in _TICK_FRACTIONS),
        (f"{max_time * fraction:+.1%}" for fraction in _TICK_FRACTIONS),
        "arena",
    )
    xs = [(point.arena_bytes or 0) / max_bytes for point in points]
    ys = [round((1 - point.extra_time / max_time) * PLOT_HEIGHT, 2) for point in points]
    for (x1, y1), (x2, y2) in pairwise(zip(xs, ys)):
        yield f'<line class="live" x1="{x1:.2%}" y1="{y1}" x2="{x2:.2%}" y2="{y2}"/>'
    for point, x, y, label_y in zip(points, xs, ys, _separate_labels(ys)):
        label = escape_markup(point.flag or "the default")
        amounts = f"{figures.format_bytes(point.arena_bytes)}, {point.extra_time:+.1%}"
        anchor, shift = ("start", 6) if x < 0.5 else ("end", -6)
        yield (
            f'<line class="leader" x1="{x:.2%}" y1="{y}" x2="{x:.2%}" y2="{label_y - 4}"/>'
            f'<circle cx="{x:.2%}" cy="{y}" r="5" fill="{"#27496d" if point.flag else "#c2410c"}">'
            f"<title>{label}: {amounts}</title></circle>"
            f'<text class="point-label" x="{x:.2%}" dx="{shift}" y="{label_y}" '
            f'text-anchor="{anchor}">{label}</text>'
        )


def _separate_labels(point_ys: list[float]) -> list[float]:
    """Returns a baseline near each point, such that no two labels share a line."""
    order = sorted(range(len(point_ys)), key=lambda index: -point_ys[index])
    baselines, previous = [0.0] * len(order), float("inf")
    for rank, index in enumerate(order):
        min_baseline = _LINE_HEIGHT * (len(order) - rank)  # leaves lines for the labels above
        previous = min(max(point_ys[index] - 8, min_baseline), previous - _LINE_HEIGHT)
        baselines[index] = round(previous, 2)
    return baselines


class ArenaChart:
    """The buffers of one arena, as rectangles over steps and offsets."""

    def __init__(self, plan: Plan, arena: Arena) -> None:
        self._plan, self._arena = plan, arena
        buffers = [buffer for buffer in plan.buffers if buffer.space == arena.space]
        self.buffers = [b for b in buffers if b.size is not None and b.offset is not None]
        self._undrawn_count = len(buffers) - len(self.buffers)
        self._live_bytes = figures.compute_live_bytes(self.buffers)
        self._first_step = min(self._live_bytes, default=0)
        self._step_count = max(self._live_bytes, default=1) - self._first_step
        self._byte_count = max([1, *((b.offset or 0) + b.size for b in self.buffers if b.size)])

    def _to_x(self, step: float) -> float:
        return round((step - self._first_step) * _PLOT_WIDTH / self._step_count, 4)

    def _to_y(self, address: int) -> float:
        return round(PLOT_HEIGHT - address * PLOT_HEIGHT / self._byte_count, 4)

    def format_legend(self, tag: str) -> str:
        """Returns the legend as markup, with each entry in an element named `tag`."""
        entries = {"key-live": "━ bytes live"} if self.buffers else {}
        if (peak_step := self._arena.peak_step) is not None:
            entries["key-peak"] = (
                f"■ live at the peak: {figures.describe_step(self._plan, peak_step)}"
            )
        if self._undrawn_count:
            entries["key-undrawn"] = f"not drawn: {self._undrawn_count} placed at run time"
        return "    ".join(
            f'<{tag} class="{name}">{escape_markup(text)}</{tag}>' for name, text in entries.items()
        )

    def draw(self) -> Iterator[str]:
        yield (
            f'<svg class="plot" width="100%" height="100%" '
            f'viewBox="0 0 {_PLOT_WIDTH} {PLOT_HEIGHT}" preserveAspectRatio="none" '
            f'data-start="{self._first_step}" data-steps="{self._step_count}" '
            f'data-bytes="{self._byte_count}">'
            f'<rect class="ground" width="{_PLOT_WIDTH}" height="{PLOT_HEIGHT}"/>'
        )
        layer_names = self._collect_layer_names()
        for index, buffer in enumerate(self.buffers):
            yield self._draw_buffer(buffer, index % _SHADE_COUNT, layer_names[index])
        corners = (f"H{self._to_x(t)}V{self._to_y(size)}" for t, size in self._live_bytes.items())
        yield f'<path class="live" d="M0 {PLOT_HEIGHT}{"".join(corners)}"/>'
        if (peak_step := self._arena.peak_step) is not None:
            yield f'<path class="peak" d="M{self._to_x(peak_step + 0.5)} 0V{PLOT_HEIGHT}"/>'
        yield "</svg>"
        yield from _draw_axes(
            (
                str(self._first_step + int(self._step_count * fraction))
                for fraction in _TICK_FRACTIONS
            ),
            (
                figures.format_rounded_bytes(int(self._byte_count * fraction))
                for fraction in _TICK_FRACTIONS
            ),
            "step",
        )

    def _collect_layer_names(self) -> defaultdict[int, set[str]]:
        """Returns, by buffer index, the layer names by which a search finds the buffer.

        A layer that is neither the first nor the last user of any buffer finds those that are live
        when it starts.
        """
        names = defaultdict[int, set[str]](set)
        for index, buffer in enumerate(self.buffers):
            for layer in filter(None, (buffer.first_layer, buffer.last_layer)):
                names[index].update((layer.name, *layer.fused))
        assigned_names = set[str]().union(*names.values())
        for step_index, step in enumerate(self._plan.steps):
            if step.layer and (new_names := {step.layer.name, *step.layer.fused} - assigned_names):
                assigned_names |= new_names
                for index, buffer in enumerate(self.buffers):
                    if buffer.lower <= step_index < buffer.upper:
                        names[index] |= new_names
        return names

    def _draw_buffer(self, buffer: PlannedBuffer, shade: int, layer_names: set[str]) -> str:
        offset, size, peak_step = buffer.offset or 0, buffer.size or 0, self._arena.peak_step
        spans = list(figures.compute_live_intervals(buffer))
        bottom, top = self._to_y(offset), self._to_y(offset + size)
        outline = "".join(
            f"M{self._to_x(lower)} {bottom}H{self._to_x(upper)}V{top}H{self._to_x(lower)}Z"
            for lower, upper in spans
        )
        is_at_peak = peak_step is not None and any(a <= peak_step < b for a, b in spans)
        details = (
            f"{buffer.name}  {buffer.type}".strip(),
            f"{figures.format_bytes(size)} at offset {offset:,}",
            "live in steps " + ", ".join(f"[{lower}, {upper})" for lower, upper in spans),
            f"written by {buffer.first_layer}" if buffer.first_layer else buffer.place,
            buffer.last_layer and f"last used by {buffer.last_layer}",
            f"then holds {', '.join(buffer.tensors[1:])}" * (len(buffer.tensors) > 1),
            buffer.kept and f"kept because {buffer.kept}",
        )
        title = "\n".join(escape_markup(line) for line in details if line)
        classes = f"buffer shade{shade}" + " at-peak" * is_at_peak
        names = "&#10;".join(map(escape_markup, [buffer.name, *sorted(layer_names)]))
        return (
            f'<path class="{classes}" d="{outline}" data-names="{names}">'
            f"<title>{title}</title></path>"
        )
