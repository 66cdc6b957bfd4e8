"""Renders a plan as one self-contained HTML page, with interactive charts and tables."""

from collections.abc import Iterable, Iterator
from string import Template

from memplan.plan import Arena, Plan
from memplan.report import figures
from memplan.report.picture import (
    PLOT_HEIGHT,
    ArenaChart,
    draw_tradeoff,
    escape_markup,
    read_asset,
)

_DETAILS_PANEL = (
    '<div class="details" hidden><pre role="status"></pre><button>Copy details</button></div>'
)


def render_html(plan: Plan, source: str) -> str:
    """Returns the page for `plan`, whose title names the file `source`."""
    return Template(read_asset("page.html")).substitute(
        title=escape_markup(f"Memory plan of {source}"),
        style=read_asset("picture.css") + read_asset("page.css"),
        sections="\n".join(_format_sections(plan)),
        script=read_asset("page.js"),
    )


def _format_sections(plan: Plan) -> Iterator[str]:
    yield from (f"<p>{escape_markup(line)}</p>" for line in figures.format_bound_hints(plan))
    for arena in figures.list_arenas(plan):
        yield from _format_arena(plan, arena)
    if plan.tradeoff:
        yield _format_table(figures.TRADEOFF_TITLE, figures.build_tradeoff_table(plan))
        yield f'<div class="figure">{_format_svg(draw_tradeoff(plan))}</div>'
    if plan.traffic:
        yield _format_table(
            "Layers, by the bytes that they transfer", figures.build_traffic_table(plan)
        )
    if plan.unplanned:
        yield _format_table(
            "Unplanned, so allocated at run time", figures.build_unplanned_table(plan)
        )


def _format_arena(plan: Plan, arena: Arena) -> Iterator[str]:
    chart, peak_step = ArenaChart(plan, arena), arena.peak_step
    peak_buffers = [] if peak_step is None else plan.live_at(peak_step, arena.space)
    yield f"<h2>{escape_markup(figures.format_heading(plan, arena))}</h2>"
    yield f"<p>{figures.describe_scope(plan, arena)}</p>"
    if peak_buffers:
        yield f'<p class="cause">{escape_markup(figures.describe_peak_cause(plan, arena))}</p>'
    yield f'<p class="legend">{chart.format_legend("span")}</p>'
    if chart.buffers:
        label = escape_markup(f"{figures.format_arena_title(arena)}, over steps and offsets")
        yield f'<div class="figure chart" tabindex="0" role="group" aria-label="{label}">'
        yield f"{_format_svg(chart.draw())}</div>{_DETAILS_PANEL}"
    totals = figures.format_totals(plan, arena).items()
    rows = (f"<tr><th>{escape_markup(label)}<td>{escape_markup(text)}" for label, text in totals)
    yield f"<table>{''.join(rows)}</table>"
    if peak_step is not None:
        title = f"Live at the peak: {figures.describe_step(plan, peak_step)}"
        yield _format_table(title, figures.build_live_buffer_table(peak_buffers))
    if layer_peaks := figures.compute_layer_peaks(plan, arena):
        yield _format_table(
            "Layers, by the bytes live at each", figures.build_layer_table(layer_peaks)
        )


def _format_svg(elements: Iterable[str]) -> str:
    return f'<svg class="plan" height="{PLOT_HEIGHT}">{"\n".join(elements)}</svg>'


def _format_table(title: str, rows: list[list[str]]) -> str:
    """Returns an HTML table. `rows` starts with the column names, which each cell repeats for the
    narrow layout.
    """
    header, *body = [[escape_markup(cell) for cell in row] for row in rows or [[]]]
    lines = ["<thead><tr>" + "".join(f"<th>{name}" for name in header) + "<tbody>"]
    for row in body:
        cells = (f'<td data-column="{name}">{cell}</td>' for name, cell in zip(header, row))
        lines.append(f"<tr>{''.join(cells)}</tr>")
    title = escape_markup(title)
    region = f'class="scroll" tabindex="0" role="region" aria-label="{title}"'
    return f'<h2>{title}</h2><div {region}><table class="buffers">{"\n".join(lines)}</table></div>'
