"""Tokens a second as an SVG: a group of bars for each task."""

import math
from html import escape

from .report import Figures

WIDTH, HEIGHT = 860, 340
LEFT, RIGHT, TOP, BOTTOM = 44, 12, 64, 32
# Told apart with any kind of colour vision. Ours are the blues, and plain decoding the greys.
COLOURS = {
    "plain": "#999999",
    "plain-sampled": "#cccccc",
    "off": "#555555",
    "specdec": "#0072b2",
    "specdec-distilled": "#332288",
    "specdec-int8-cache": "#6699cc",
    "specdec-sampled": "#56b4e9",
    "specdec-seeded": "#a6d8f5",
    "specdec-fixed": "#004466",
    "baseline": "#cc79a7",
    "openvino": "#d55e00",
    "genai": "#e69f00",
    "llama": "#009e73",
}
LABELS = {"openvino": "OpenVINO GenAI", "genai": "onnxruntime-genai", "llama": "llama.cpp"}


def svg(by_task: Figures, title: str) -> str:
    names = list(next(iter(by_task.values())))
    highest = max(row.tokens_per_second or 0 for rows in by_task.values() for row in rows.values()) or 1
    step = _round_step(highest / 5)
    ticks = math.ceil(highest / step)
    floor, scale = HEIGHT - BOTTOM, (HEIGHT - TOP - BOTTOM) / (ticks * step)
    parts = [_box(0, 0, WIDTH, HEIGHT, "white"), _text(LEFT, 20, title, "start", 14)]

    x = float(LEFT)
    for name in names:
        peer, _, setting = name.partition(":")
        label = f"{LABELS[peer]} ({setting})" if setting else name
        parts += [_box(x, 31, 11, 11, COLOURS[peer]), _text(x + 15, 41, label, "start")]
        x += 32 + 6.4 * len(label)

    for tick in range(ticks + 1):
        y = floor - tick * step * scale
        parts += [
            _box(LEFT, y, WIDTH - LEFT - RIGHT, 1, "#e4e4e4"),
            _text(LEFT - 6, y + 4, f"{tick * step:g}", "end"),
        ]

    group = (WIDTH - LEFT - RIGHT) / len(by_task)
    bar = group / (len(names) + 1)
    for i, (task, rows) in enumerate(by_task.items()):
        parts.append(_text(LEFT + (i + 0.5) * group, floor + 18, task, "middle"))
        for j, name in enumerate(names):
            value = rows[name].tokens_per_second or 0
            x, y = LEFT + i * group + (j + 0.5) * bar, floor - value * scale
            parts.append(_box(x + 1, y, bar - 2, value * scale, COLOURS[name.partition(":")[0]]))
            parts.append(_text(x + bar / 2, y - 3, f"{value:.0f}", "middle", 10))

    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif">'
    return "\n".join([head, f"<title>{escape(title)}</title>", *parts, "</svg>\n"])


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{fill}"/>'


def _text(x: float, y: float, text: str, anchor: str, size: int = 12) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}">{escape(text)}</text>'
