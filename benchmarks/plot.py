"""Draws the published figures as SVG. `python -m benchmarks.publish` saves the drawing."""

import math
import re
from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from benchmarks.results import Run
from benchmarks.timing import Row

WIDTH, LINE_HEIGHT = 840, 22
OURS, PEER, SLOWER, INK, GRID = "#0b66b3", "#777777", "#c8500a", "#222222", "#dddddd"

#: Each line of the lower chart, and the groups whose rows it shows.
LINES = {
    "Attention": ("attention", "attention_bf16", "real_layer"),
    "Attention, backward": ("attention_backward",),
    "Attention, decoding": ("decode", "paged_decode"),
    "Attention, with masks": ("attention_masks",),
    "The delta rule and the gates": ("delta", "delta_training", "delta_decode", "kda", "gates"),
    "Generation, beside llama.cpp": ("generation", "generation_hybrid"),
    "Linear layers": ("linear",),
    "Models in transformers": ("smol", "qwen", "encoders", "qwen_training", "alternating"),
    "Matrix product": ("matmul",),
    "Thin products": ("thin_products",),
    "Batched products": ("batched_products",),
    "Square products": ("square_products",),
    "Unit kernels, beside Numba": ("units",),
    "Programs, beside NumPy": ("programs",),
    "Fused programs": ("fusion",),
    "Short axes": ("short_axes",),
}


class Style(NamedTuple):
    """Which curve of a panel: whose it is, by its colour, and whether it is of causal attention, which is dashed."""

    colour: str
    is_causal: bool


#: The GFLOP/s at each length.
Curve = dict[int, float]

#: Each entry's left edge, text and style.
LEGEND = [
    (330, "rudac", Style(OURS, is_causal=False)),
    (415, "fastest peer", Style(PEER, is_causal=False)),
    (540, "rudac, causal", Style(OURS, is_causal=True)),
    (670, "fastest peer, causal", Style(PEER, is_causal=True)),
]


def text(x: float, y: float, words: object, anchor: str = "start", colour: str = INK, bold: bool = False) -> str:
    style = f'text-anchor="{anchor}" fill="{colour}"' + (' font-weight="bold"' if bold else "")
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(str(words))}</text>'


def line(points: list[tuple[float, float]], colour: str, width: int = 1, dashed: bool = False) -> str:
    style = f'fill="none" stroke="{colour}" stroke-width="{width}"' + (' stroke-dasharray="5 3"' if dashed else "")
    return f'<polyline points="{" ".join(f"{x:.0f},{y:.0f}" for x, y in points)}" {style}/>'


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3.5" fill="{colour}"/>'


def attention_panels(rows: list[Row]) -> dict[int, dict[Style, Curve]]:
    """The curves for each head size."""
    panels: dict[int, dict[Style, Curve]] = {}
    for row in rows:
        if case := re.fullmatch(r"attention, bhsd, size (\d+), (\d+) tokens(, causal)?", row.case):
            size, tokens, is_causal = int(case[1]), int(case[2]), case[3] is not None
            panel = panels.setdefault(size, {})
            panel.setdefault(Style(OURS, is_causal), {})[tokens] = row.ours
            panel.setdefault(Style(PEER, is_causal), {})[tokens] = row.peer
    return panels


def attention_chart(rows: list[Row], top: int, bottom: int) -> Iterator[str]:
    """A panel for each head size, with the GFLOP/s at each length that was timed."""
    panels = attention_panels(rows)
    fastest = max(max(curve.values()) for panel in panels.values() for curve in panel.values())
    highest_tick = 50 * math.ceil(fastest / 50)
    panel_width = WIDTH / len(panels)
    pixels_per_gflops = (bottom - top) / highest_tick

    def height(speed: float) -> float:
        return bottom - speed * pixels_per_gflops

    yield text(10, top - 34, "Attention in f32 on a CPU, GFLOP/s", bold=True)
    for x, label, style in LEGEND:
        yield line([(x, top - 38), (x + 22, top - 38)], style.colour, 2, style.is_causal)
        yield text(x + 27, top - 34, label)
    for at, (size, panel) in enumerate(sorted(panels.items())):
        left, right = at * panel_width + 40, (at + 1) * panel_width - 10
        lengths = sorted({tokens for curve in panel.values() for tokens in curve})
        xs = {tokens: left + (right - left) * (index + 0.5) / len(lengths) for index, tokens in enumerate(lengths)}
        yield text((left + right) / 2, top - 9, f"head size {size}", "middle")
        yield text((left + right) / 2, bottom + 31, "tokens", "middle")
        yield from (text(x, bottom + 16, tokens, "middle") for tokens, x in xs.items())
        for tick in range(0, highest_tick + 1, 50):
            yield line([(left, height(tick)), (right, height(tick))], GRID)
            yield text(left - 5, height(tick) + 4, tick, "end")
        for style, curve in panel.items():
            points = [(xs[tokens], height(curve[tokens])) for tokens in sorted(curve)]
            yield line(points, style.colour, 2, style.is_causal)
            yield from (dot(x, y, style.colour) for x, y in points)


def ratio_chart(lines: dict[str, list[Row]], top: int, bottom: int) -> Iterator[str]:
    """A dot for every case, so that none is picked for looking good. The axis is logarithmic."""
    powers = [math.log2(row.figure) for rows in lines.values() for row in rows]
    low, high = min(math.floor(min(powers)), -1), max(math.ceil(max(powers)), 1)

    def x_of(ratio: float) -> float:
        return 200 + (WIDTH - 330) * (math.log2(ratio) - low) / (high - low)

    yield text(10, top - 14, "Speed as a multiple of the fastest peer's, with a dot for each case", bold=True)
    yield dot(x_of(2**high) - 105, top - 18, SLOWER)
    yield text(x_of(2**high) - 96, top - 14, "slower, or missed its target")
    for power in range(low, high + 1):
        yield line([(x_of(2**power), top), (x_of(2**power), bottom)], INK if power == 0 else GRID)
        yield text(x_of(2**power), bottom + 16, f"{2**power:g}x", "middle")
    for at, (label, rows) in enumerate(lines.items()):
        y = top + LINE_HEIGHT * (at + 0.5)
        least, most = min(row.figure for row in rows), max(row.figure for row in rows)
        yield text(190, y + 4, label, "end")
        yield text(WIDTH - 120, y + 4, f"{least:.2f}x to {most:.2f}x")
        yield line([(x_of(least), y), (x_of(most), y)], GRID, 7)
        for row in rows:
            yield dot(x_of(row.figure), y, SLOWER if row.figure < 1 or row.missed else OURS)


def is_speedup(row: Row) -> bool:
    """The other rows are sizes, times, or ratios of rudac's own times, which have an upper bound."""
    return row.unit == "x" and row.ceiling is None


def draw(runs: dict[str, Run]) -> str:
    lines = {}
    for label, groups in LINES.items():
        if rows := [row for group in groups if group in runs for row in runs[group].rows if is_speedup(row)]:
            lines[label] = rows
    bottom = 310 + LINE_HEIGHT * len(lines)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" font-family="sans-serif" '
        'font-size="12">',
        f'<rect width="{WIDTH}" height="{bottom + 28}" fill="white"/>',
        *(attention_chart(runs["attention"].rows, 55, 230) if "attention" in runs else ()),
        *ratio_chart(lines, 310, bottom),
        "</svg>\n",
    ]
    return "\n".join(parts)
