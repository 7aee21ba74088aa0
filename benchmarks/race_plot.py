"""Draws a race as an SVG for the docs. Plotly would need a browser to write one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 380, 56, 24, 40, 48
COLOURS = ("#d9480f", "#1971c2", "#2f9e44", "#9c36b5")
GREY = "#495057"


@dataclass
class Curve:
    """A run: its loss against seconds, and its total time and validation loss."""

    name: str
    points: list[tuple[float, float]]
    seconds: float
    loss: float


def draw(curves: Sequence[Curve], title: str) -> str:
    """A line for each run's way and a dot for its end. The last curve is the baseline."""
    slowest = max(curve.seconds for curve in curves)
    tick = 10 * math.ceil(slowest / 120)
    longest = tick * math.ceil(slowest / tick)
    lowest = math.floor(5 * min(loss for curve in curves for _, loss in [*curve.points, (0, curve.loss)])) / 5
    highest = lowest + 1.4

    def x(seconds: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * seconds / longest, 1)

    def y(loss: float) -> float:
        return round(TOP + (HEIGHT - TOP - BOTTOM) * (highest - loss) / (highest - lowest), 1)

    def rule(loss: float, style: str) -> str:
        return f'<path d="M{LEFT} {y(loss)}H{WIDTH - RIGHT}" {style}/>'

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for loss in (lowest + 0.2 * step for step in range(8)):
        parts += [rule(loss, 'stroke="#e9ecef"'), _text(LEFT - 8, y(loss) + 4, f"{loss:.1f}", "end")]
    parts += [_text(x(mark), HEIGHT - BOTTOM + 18, str(mark)) for mark in range(0, longest + 1, tick)]
    parts.append(_text(x(longest / 2), HEIGHT - 8, "Seconds since the process started"))
    parts.append(_text(LEFT, 22, title, "start"))
    parts.append(rule(curves[-1].loss, f'stroke="{GREY}" stroke-dasharray="4 4"'))
    for index, curve in enumerate(curves):
        colour = GREY if curve is curves[-1] else COLOURS[index % len(COLOURS)]
        points = " ".join(f"{x(seconds)},{y(loss)}" for seconds, loss in curve.points if loss <= highest)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts.append(f'<circle cx="{x(curve.seconds)}" cy="{y(curve.loss)}" r="5" fill="{colour}"/>')
        label = f"{curve.name}: {curve.loss:.3f} in {curve.seconds:.1f} s"
        parts.append(_text(WIDTH - RIGHT - 8, TOP + 20 + 18 * index, label, "end", colour))
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f"<svg {frame}>", *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = GREY) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'
