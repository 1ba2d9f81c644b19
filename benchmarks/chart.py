"""`python -m benchmarks.chart results.json`: draw what `benchmarks.compare --json` saved."""

import json
import statistics
from collections import ChainMap
from html import escape
from pathlib import Path
from typing import Any

import click

from .contenders import CONTENDERS, OURS

# The workloads that are drawn, in order, and the loaders, by the module that each imports.
JOBS = {
    "jpeg": "Images: JPEG files to augmented crops (images per second)",
    "text": "Text: JSONL files to tokenized, packed rows (rows of 1,024 tokens per second)",
    "table": "Tables: 10 million rows of Parquet, shuffled (rows per second)",
    "small": "Small arrays in memory, 28 x 28 (samples per second)",
    "large": "Large arrays in memory, 3 x 224 x 224 (samples per second)",
}
LOADERS = {
    "torch": "PyTorch DataLoader",
    "torchvision": "PyTorch DataLoader",
    "tensorflow": "tf.data",
    "grain": "Grain",
    "spdl": "SPDL",
    "nvidia": "NVIDIA DALI, on the CPU",
    "datasets": "Hugging Face datasets",
    "zephon": "Zephon",
}
WIDTH, NAMES, LONGEST, ROW, MARGIN = 760, 200, 460, 20, 16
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
    machine = f"{report['workers']} workers on {report['cores']} cores"
    title = f"Medians with {machine}. Each other loader is in its best configuration."
    y = MARGIN + ROW // 2
    parts = [_text(MARGIN, y, title)]
    for workload, job in JOBS.items():
        if not (rates := _best(workload, report["results"].get(workload, {}))):
            continue
        y += ROW * 3 // 2
        parts.append(_text(MARGIN, y, job, 'class="head"'))
        for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y += ROW
            length = max(1, round(LONGEST * rate / max(rates.values())))
            kind = "ours" if name == OURS else "peer"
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


def _best(workload: str, results: dict[str, Any]) -> dict[str, float]:
    """Our rate with the defaults, and the highest of each other loader's."""
    rates: dict[str, float] = {}
    for name, result in results.items():
        module = CONTENDERS[workload][name].module.partition(".")[0]
        if (loader := OURS if name == OURS else LOADERS.get(module)) and not result["problem"]:
            rates[loader] = max(rates.get(loader, 0), statistics.median(result["rates"]))
    return rates


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'


@click.command(context_settings={"show_default": True})
@click.argument(
    "results", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--out", default="docs/benchmark.svg", type=click.Path(path_type=Path))
def main(results: tuple[Path, ...], out: Path) -> None:
    """Draw the RESULTS of runs of `benchmarks.compare --json` as one bar chart."""
    try:
        reports = [json.loads(path.read_text()) for path in results]
        chart = draw(reports[0] | {"results": ChainMap(*(each["results"] for each in reports))})
    except (ValueError, KeyError, TypeError) as error:
        message = f"the files are not what `benchmarks.compare --json` saves: {error!r}"
        raise click.ClickException(message) from error
    out.write_text(chart)


if __name__ == "__main__":
    main()
