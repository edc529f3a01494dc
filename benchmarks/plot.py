"""Draw docs/performance.svg from the tables in docs/performance.md, so that each figure is written down once."""

import math
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[1] / "docs"
WIDTH, ROW = 840, 22
OURS, PEER, SLOWER, INK, GRID = "#0b66b3", "#777777", "#c8500a", "#222222", "#dddddd"

#: Labels for the sections whose heading does not stand alone, or whose peer is not torch.
LABELS = {
    "Backward": "Attention, backward",
    "Decoding": "Attention, decoding",
    "Masks and memory": "Attention, with masks",
    "Unit kernels": "Unit kernels, beside Numba",
    "Programs": "Programs, beside NumPy",
}


class Row(NamedTuple):
    section: str
    case: str
    detail: str
    figure: str
    target: str

    @property
    def ratio(self) -> float:
        return float(self.figure.removesuffix("x"))

    @property
    def is_speed(self) -> bool:
        """The other rows are sizes, times, or ratios of rudac's own times, which have an upper bound."""
        return self.figure.endswith("x") and not self.target.startswith("<")


def rows(page: str) -> Iterator[Row]:
    section = ""
    for line in page.splitlines():
        if line.startswith("#"):
            section = line.lstrip("# ")
        elif line.startswith("| ") and len(cells := line.split("|")[1:-1]) == 4:
            yield Row(section, *map(str.strip, cells))


def text(x: float, y: float, words: object, anchor: str = "start", colour: str = INK, bold: bool = False) -> str:
    style = f'text-anchor="{anchor}" fill="{colour}"' + (' font-weight="bold"' if bold else "")
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(str(words))}</text>'


def line(points: list[tuple[float, float]], colour: str, width: int = 1, dashed: bool = False) -> str:
    style = f'fill="none" stroke="{colour}" stroke-width="{width}"' + (' stroke-dasharray="5 3"' if dashed else "")
    return f'<polyline points="{" ".join(f"{x:.0f},{y:.0f}" for x, y in points)}" {style}/>'


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3.5" fill="{colour}"/>'


def attention(table: list[Row], top: int, bottom: int) -> Iterator[str]:
    """A panel for each head size: GFLOP/s at each length that was timed."""
    curves: dict[int, dict[tuple[str, bool], dict[int, float]]] = {}
    for row in table:
        case = re.fullmatch(r"bhsd, size (\d+), (\d+) tokens(, causal)?", row.case)
        if row.section == "Attention" and case:
            for colour, speed in zip((OURS, PEER), row.detail.split()[:3:2], strict=True):
                curve = curves.setdefault(int(case[1]), {}).setdefault((colour, bool(case[3])), {})
                curve[int(case[2])] = float(speed)
    fastest = max(max(curve.values()) for panel in curves.values() for curve in panel.values())
    ceiling, pitch = 50 * math.ceil(fastest / 50), WIDTH / len(curves)
    per_speed = (bottom - top) / ceiling

    yield text(10, top - 34, "Attention in f32 on a CPU, GFLOP/s", bold=True)
    for at, (name, colour) in enumerate([("rudac", OURS), ("torch", PEER)] * 2):
        x, is_causal = 380 + 105 * at + 20 * (at == 3), at > 1
        yield line([(x, top - 38), (x + 22, top - 38)], colour, 2, is_causal)
        yield text(x + 27, top - 34, name + ", causal" * is_causal)
    for at, (size, panel) in enumerate(sorted(curves.items())):
        left, right = at * pitch + 40, (at + 1) * pitch - 10
        lengths = sorted({tokens for curve in panel.values() for tokens in curve})
        xs = {tokens: left + (right - left) * (index + 0.5) / len(lengths) for index, tokens in enumerate(lengths)}
        yield text((left + right) / 2, top - 9, f"head size {size}", "middle")
        yield text((left + right) / 2, bottom + 31, "tokens", "middle")
        yield from (text(x, bottom + 16, tokens, "middle") for tokens, x in xs.items())
        for tick in range(0, ceiling + 1, 50):
            yield line([(left, bottom - tick * per_speed), (right, bottom - tick * per_speed)], GRID)
            yield text(left - 5, bottom - tick * per_speed + 4, tick, "end")
        for (colour, is_causal), curve in panel.items():
            points = [(xs[tokens], bottom - curve[tokens] * per_speed) for tokens in sorted(curve)]
            yield line(points, colour, 2, is_causal)
            yield from (dot(x, y, colour) for x, y in points)


def ratios(sections: dict[str, list[Row]], top: int, bottom: int) -> Iterator[str]:
    """A dot for every case, so that none is picked for looking good."""
    powers = [math.log2(row.ratio) for cases in sections.values() for row in cases]
    low, high = min(math.floor(min(powers)), -1), max(math.ceil(max(powers)), 1)

    def place(ratio: float) -> float:
        return 200 + (WIDTH - 330) * (math.log2(ratio) - low) / (high - low)

    yield text(10, top - 14, "Speed as a multiple of torch's, with a dot for each case", bold=True)
    yield dot(place(2**high) - 105, top - 18, SLOWER) + text(
        place(2**high) - 96, top - 14, "slower, or missed its target"
    )
    for power in range(low, high + 1):
        yield line([(place(2**power), top), (place(2**power), bottom)], GRID if power else INK)
        yield text(place(2**power), bottom + 16, f"{2**power:g}x", "middle")
    for at, (section, cases) in enumerate(sections.items()):
        y = top + ROW * (at + 0.5)
        least, most = min(row.ratio for row in cases), max(row.ratio for row in cases)
        yield text(190, y + 4, LABELS.get(section, section), "end")
        yield text(WIDTH - 120, y + 4, f"{least:.2f}x to {most:.2f}x")
        yield line([(place(least), y), (place(most), y)], GRID, 7)
        yield from (dot(place(x.ratio), y, SLOWER if x.ratio < 1 or "missed" in x.target else OURS) for x in cases)


def draw(page: str) -> str:
    table = [row for row in rows(page) if row.is_speed]
    sections: dict[str, list[Row]] = {}
    for row in table:
        sections.setdefault(row.section, []).append(row)
    bottom = 310 + ROW * len(sections)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" font-family="sans-serif" '
        'font-size="12">',
        f'<rect width="{WIDTH}" height="{bottom + 28}" fill="white"/>',
        *attention(table, 55, 230),
        *ratios(sections, 310, bottom),
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw((DOCS / "performance.md").read_text()))
