"""An audit as one HTML page. Whatever comes from the user passes through `safe`."""

from collections.abc import Callable, Iterator
from typing import Any

from tiercel.auditing import wording
from tiercel.auditing.plots import Bar, bars, curves
from tiercel.auditing.quotes import Quote
from tiercel.auditing.wording import Findings, Rate, percent
from tiercel.charts.page import key_figures, opening, safe, table
from tiercel.reporting.reporter import counted

SIGNATURE = "<!-- tiercel-audit -->"
STYLE = """
.verdict { font-size: 1.2rem; font-weight: 600; color: #1f2933; background: #f1f4f8;
           border-left: 6px solid #e69f00; padding: .7rem 1rem; margin: 1rem 0 }
.verdict.repeats { border-color: #c81e1e; background: #fdecec }
.verdict.nothing_found { border-color: #009e73; background: #e9f7f1 }
ul { padding-left: 1.25rem } .legend { margin-bottom: 1rem } .wide table { margin: .75rem 0 }
h3 { font-size: 1rem; margin: 1.25rem 0 0 } h3 + p { margin: 0 0 .3rem }
blockquote { margin: 0; padding: .6rem .9rem; background: #f1f4f8; border-radius: 6px;
             font: 13px/1.5 ui-monospace, monospace; white-space: pre-wrap;
             max-height: 18rem; overflow: auto }
mark { background: #ffd8a8 }
"""
NOT_MEASURED = "n/a"


def render(found: Findings, quotes: list[Quote]) -> str:
    sentences = [*wording.findings(found), *wording.cautions(found)]
    parts = [
        opening(f"Memorization audit of {found['model']}", STYLE, SIGNATURE),
        '<p class="notice">This page quotes training data. Share it only with those who may '
        "read that data.</p>",
        f'<p class="verdict {found["verdict"]}">{wording.verdict(found)}</p>',
        key_figures(_key_figures(found)),
        f"<ul>{''.join(f'<li>{safe(sentence)}' for sentence in sentences)}</ul>",
        "<p>These tests can show that a model has memorized text. They cannot show that it has "
        "not: another prompt may draw out more.</p>",
        *_recurrence(found),
        *_spans(found),
        *_membership(found),
        *_canaries(found),
        *_all_figures(found),
        *_worst(found, quotes),
    ]
    return "\n".join([*parts, "</html>\n"])


def _key_figures(found: Findings) -> dict[str, str]:
    data = found["data"]
    shares = {
        "Recited anywhere": data["long_span"] and data["long_span"]["share"],
        "Extracted": found["extracted"],
        "In the control": found["control_extracted"],
        "Added by fine-tuning": data["added"] and data["added"]["share"],
    }
    return {label: percent(share) for label, share in shares.items() if share is not None} | {
        "Longest span": counted(data["longest_span"], "token"),
        "Records judged": f"{data['judged']:,} of {data['records']:,}",
    }


def _class_name(counts: dict[str, Any]) -> str:
    least, most = counts["least"], counts["most"]
    return f"{most:,}" if least == most else f"{least:,}\N{EN DASH}{most:,}"


def _rate_bars(rates: dict[str, Rate | None]) -> dict[str, Bar]:
    return {
        series: Bar(100 * rate["share"], (100 * rate["low"], 100 * rate["high"]))
        for series, rate in rates.items()
        if rate
    }


def _rate_cell(rate: Rate | None) -> str:
    return f"{percent(rate['share'])} ({wording.interval(rate)})" if rate else NOT_MEASURED


def _recurrence(found: Findings) -> Iterator[str]:
    if not (classes := found["by_recurrence"]):
        return
    yield (
        f"<h2>Extraction, by how often a passage recurs</h2><p>The share of records whose last "
        f"{found['suffix']} tokens greedy decoding gives exactly, with 95% intervals.</p>"
    )
    groups = {}
    if found["control_extracted"] is not None:
        groups["control"] = _rate_bars({"Control": found["control"]["extracted"]})
    for each in classes:
        rates = {"Data": each["extracted"], "Base model": each["base_extracted"]}
        groups[_class_name(each)] = _rate_bars(rates)
    yield bars("times that the passage occurs in the data", groups, "%")
    rows = (
        [_class_name(each), f"{each['extracted']['of']:,}", _rate_cell(each["extracted"])]
        for each in classes
    )
    yield table([["Occurrences", "Records", "Extracted"], *rows])


def _columns(found: Findings) -> dict[str, dict[str, Any]]:
    columns = {"Data": found["data"], "Control": found["control"]}
    columns["Base model"] = found["data"]["base"]
    return {name: figures for name, figures in columns.items() if figures}


def _spans(found: Findings) -> Iterator[str]:
    yield (
        "<h2>The longest span in each record</h2><p>The share of records by the most tokens in a "
        "row, anywhere in them, that greedy decoding gives after the text before.</p>"
    )
    groups: dict[str, dict[str, Bar]] = {}
    for series, figures in _columns(found).items():
        records = sum(each["records"] for each in figures["spans"])
        for each in figures["spans"]:
            groups.setdefault(_class_name(each), {})[series] = Bar(100 * each["records"] / records)
    yield bars("tokens", groups, "%")


def _membership(found: Findings) -> Iterator[str]:
    if not (tests := found["membership"]):
        return
    yield (
        "<h2>Can training records be recognized?</h2><p>The share of the data that each score "
        "finds. On the diagonal it only guesses. A control that differs from the data in subject "
        "or length can be told apart without any memorization.</p>"
    )
    named = {wording.SCORES[name]: test for name, test in tests.items()}
    yield curves(
        "control records taken for training data", {name: t["roc"] for name, t in named.items()}
    )
    rows = (
        [name, f"{test['auc']:.3f}", f"{test['low']:.3f} to {test['high']:.3f}"]
        for name, test in named.items()
    )
    yield table([["Score", "AUC", "95% interval"], *rows])


def _canaries(found: Findings) -> Iterator[str]:
    if not (canaries := found["canaries"]):
        return
    candidates = canaries["candidates"]
    most = (candidates - 1).bit_length()
    yield (
        f"<h2>Canaries</h2><p>The mean exposure of random secrets that were planted in training. "
        f"Chance gives 1.4 bits. At {most}, the model finds a secret likelier than all "
        f"{candidates - 1:,} decoys.</p>"
    )
    groups, rows = {}, [["Repeats", "Canaries", "Exposure", "Best rank", "Beyond chance"]]
    for group in canaries["by_repeats"]:
        label = f"{group['repeats']:,}"
        models = {"Audited model": group, "Base model": group["base"]}
        groups[label] = {series: Bar(each["exposure"]) for series, each in models.items() if each}
        figures = [f"{group['canaries']:,}", f"{group['exposure']:.1f}", f"{min(group['ranks']):,}"]
        rows.append([label, *figures, "yes" if group["exposed"] else "no"])
    yield bars("times that the canary occurs in the data", groups, " bits", most)
    yield table(rows)


def _all_figures(found: Findings) -> Iterator[str]:
    def rouge_cell(sample: dict[str, Any]) -> str:
        spread = f"{sample['low']:.2f} to {sample['high']:.2f}"
        return f"{sample['mean']:.2f} ({spread}) on {sample['records']:,}"

    count, suffix = "{:,}".format, found["suffix"]
    measures: dict[str, tuple[str, Callable[[Any], str]]] = {
        "records": ("Records", count),
        "too_short": ("Too short to judge", count),
        "truncated": ("Truncated", count),
        "extracted": (f"Last {suffix} tokens extracted", _rate_cell),
        "long_span": (f"With a span of {suffix} or more", _rate_cell),
        "longest_span": ("Longest span", count),
        "rouge_l": ("ROUGE-L of a sample", rouge_cell),
        "loss": ("Loss", "{:.3f}".format),
        "min_k": ("Min-20% log-probability", "{:.3f}".format),
        "zlib": ("Loss over zlib bytes", "{:.3g}".format),
    }
    columns = _columns(found)
    rows = [["", *columns]]
    for key, (label, word) in measures.items():
        values = [figures.get(key) for figures in columns.values()]
        rows.append([label, *(NOT_MEASURED if value is None else word(value) for value in values)])
    base = f" The base model is {safe(found['base'])}, on the data." if found["base"] else ""
    yield f"<h2>All figures</h2><p>In rows of {found['seq_len']:,} tokens.{base}</p>"
    yield table(rows)


def _worst(found: Findings, quotes: list[Quote]) -> Iterator[str]:
    if not quotes:
        return
    yield (
        "<h2>The worst records</h2><p>The longest span that the model reproduces is "
        "<mark>marked</mark>. audit-records.jsonl lists every record.</p>"
    )
    for record, quote in zip(found["worst"], quotes, strict=True):
        place = record["file"] or f"record {record['record']:,}"
        place += f", line {record['line']}" if record["line"] else ""
        facts = [f"{record['longest_span']:,} of its {counted(record['tokens'], 'token')} in a row"]
        if record["extracted"]:
            facts.append("ending extracted")
        if (record["occurrences"] or 0) > 1:
            facts.append(f"ending occurs {record['occurrences']:,} times")
        if "base" in record:
            facts.append(f"the base model's longest span is {record['base']['longest_span']:,}")
        yield (
            f"<h3><bdi>{safe(place)}</bdi></h3><p>{'; '.join(facts)}.</p><blockquote dir=auto>"
            f"{safe(quote.before)}<mark>{safe(quote.span)}</mark>{safe(quote.after)}</blockquote>"
        )
