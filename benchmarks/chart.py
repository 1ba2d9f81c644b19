"""`python -m benchmarks.chart results.json`: draw what `benchmarks.compare --json` saved."""

import json
import statistics
from html import escape
from pathlib import Path
from typing import Any

import click

from .contenders import OURS

WIDTH, NAMES, LONGEST, ROW, MARGIN = 760, 280, 380, 20, 16
# Its own background, since a page's theme need not be the browser's.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.page { fill: #ffffff } .ours { fill: #0969da } .peer { fill: #8c959f } .head { font-weight: 600 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .ours { fill: #4493f8 } .peer { fill: #6e7681 }
}
"""


def draw(report: dict[str, Any]) -> str:
    """A group of bars for each workload, each group on its own scale."""
    title = f"Samples per second: medians, {report['workers']} workers on {report['cores']} cores"
    y = MARGIN + ROW // 2
    parts = [_text(MARGIN, y, title)]
    for workload, results in report["results"].items():
        rates = {n: statistics.median(r["rates"]) for n, r in results.items() if not r["problem"]}
        if not rates:
            continue
        y += ROW * 3 // 2
        parts.append(_text(MARGIN, y, workload, 'class="head"'))
        for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y += ROW
            length = max(1, round(LONGEST * rate / max(rates.values())))
            kind = "ours" if name.startswith(OURS) else "peer"
            parts += [
                _text(NAMES - 8, y, name, 'text-anchor="end"'),
                f'<rect class="{kind}" x="{NAMES}" y="{y - 12}" width="{length}" height="15"/>',
                _text(NAMES + length + 6, y, f"{rate:,.0f}"),
            ]
    height = y + MARGIN
    size = f'width="{WIDTH}" height="{height}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {height}">',
        f"<title>{escape(title)}</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="page" {size} rx="6"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'


@click.command(context_settings={"show_default": True})
@click.argument("results", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--out", default="docs/benchmark.svg", type=click.Path(path_type=Path))
def main(results: Path, out: Path) -> None:
    """Draw the RESULTS of `benchmarks.compare --json` as a bar chart."""
    try:
        chart = draw(json.loads(results.read_text()))
    except (ValueError, KeyError, TypeError) as error:
        message = f"{results} is not what `benchmarks.compare --json` saves: {error!r}"
        raise click.ClickException(message) from error
    out.write_text(chart)


if __name__ == "__main__":
    main()
