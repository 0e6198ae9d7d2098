"""The tables and the chart of the lab's benchmark, and their places in docs/benchmarks.md."""

import os
import re
import statistics
from collections.abc import Sequence

from harness import ROOT

PAGE = ROOT / "docs/benchmarks.md"
CHART = ROOT / "docs/benchmarks-pod-start.svg"
CHARTED = ["pod-not-ready", "pod-real", "pod-five"]


def spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.1f} ({min(seconds):.1f}–{max(seconds):.1f})"


def publish(name: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a table. With LAB_PUBLISH set, it also replaces the page's table of that name."""
    lines = [f"| {' | '.join(row)} |\n" for row in [header, *rows]]
    table = "".join([lines[0], f"|---|{'--:|' * (len(header) - 1)}\n", *lines[1:]])
    print(f"\n{table}", flush=True)
    if os.environ.get("LAB_PUBLISH"):
        PAGE.write_text(block(name).sub(lambda found: f"{found[1]}{table}\n{found[3]}", PAGE.read_text()))
        CHART.write_text(chart(PAGE.read_text()))


def block(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?s)(<!-- {name} -->\n)(.*?)(<!-- end -->)")


def chart(page: str) -> str:
    """The medians as bars on one scale."""
    tables = [found[2] for name in CHARTED if (found := block(name).search(page)) and found[2].strip()]
    groups = [(table.split("|")[1].split("(")[0], re.findall(r"\| (With[^|]*) \| ([\d.]+)", table)) for table in tables]
    scale = 480 / max(float(seconds) for _, bars in groups for _, seconds in bars)
    shapes, y = [], 0
    for title, bars in groups:
        y += 30
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{title.strip()}</text>')
        for label, seconds in bars:
            y += 24
            width, colour = round(float(seconds) * scale), "#afb8c1" if label.startswith("Without") else "#1f6feb"
            shapes += [
                f'<text x="212" y="{y}" text-anchor="end">{label}</text>',
                f'<rect x="220" y="{y - 14}" width="{width}" height="18" fill="{colour}"/>',
                f'<text x="{228 + width}" y="{y}">{seconds} s</text>',
            ]
    size = f'width="760" height="{y + 16}" font-family="sans-serif" font-size="13"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', background, *shapes, "</svg>\n"])
