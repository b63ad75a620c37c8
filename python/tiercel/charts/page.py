"""The parts of an HTML page that has no scripts and nothing to fetch."""

from collections.abc import Mapping, Sequence
from html import escape

from tiercel.console.display import printable

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #fff; margin: 0 auto;
       max-width: 62rem; padding: 1.5rem 1rem 3rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .25rem }
p { color: #52606d; margin: .25rem 0 .75rem }
.notice { background: #fff4d6; color: #5c4400; padding: .5rem .75rem; border-radius: 6px }
.figures { display: flex; flex-wrap: wrap; gap: .75rem; margin: 1rem 0 }
.figures div { flex: 1 1 9rem; background: #f1f4f8; border-radius: 6px; padding: .6rem .9rem }
.figures b { display: block; font-size: 1.3rem }
.wide { overflow-x: auto } .wide svg { display: block; min-width: 44rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem 1.25rem .2rem 0; text-align: left; vertical-align: top }
th, .wide td { white-space: nowrap } .wide table { margin-top: 1.75rem }
.wide tr { border-bottom: 1px solid #e4e7eb } .number { text-align: right }
.legend span { margin-right: 1rem; white-space: nowrap }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
"""


def safe(words: str) -> str:
    return escape(printable(words))


def opening(title: str, style: str = "", signature: str = "") -> str:
    return (
        f'<!doctype html>{signature}<html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{safe(title)}</title><style>{STYLE}{style}</style><h1>{safe(title)}</h1>"
    )


def key_figures(figures: Mapping[str, str]) -> str:
    boxes = (f"<div>{safe(label)}<b>{safe(value)}</b></div>" for label, value in figures.items())
    return f'<div class="figures">{"".join(boxes)}</div>'


def figure(svg: str, colours: Mapping[str, str]) -> str:
    """A chart, and the legend of its colours by label."""
    legend = "".join(
        f'<span><i style="background:{colour}"></i>{label}</span> '
        for label, colour in colours.items()
    )
    return f'<div class="wide">{svg}</div><div class="legend">{legend}</div>'


def table(cells: Sequence[Sequence[str]]) -> str:
    """The first row has the headings."""
    kinds = ["number" if index and heading else "" for index, heading in enumerate(cells[0])]
    rows = (
        "<tr>"
        + "".join(
            f'<{"td" if index else "th"} class="{kind}">{safe(cell)}'
            for cell, kind in zip(row, kinds, strict=True)
        )
        for index, row in enumerate(cells)
    )
    return f'<div class="wide"><table>{"".join(rows)}</table></div>'
