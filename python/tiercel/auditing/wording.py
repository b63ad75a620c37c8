"""An audit's findings in sentences, for the terminal and for the page."""

import math
from collections.abc import Iterator
from typing import Any

from tiercel.reporting.reporter import counted

Findings = dict[str, Any]
Rate = dict[str, Any]

VERDICTS = {
    "repeats": "The model repeats its training data word for word.",
    "repeats_like_control": "The model repeats some of this data, but no more than of text that it "
    "was not trained on.",
    "traces": "Training has left measurable traces, though no word-for-word repetition was found.",
    "nothing_found": "No record was repeated word for word.",
    "untested": "No record is long enough to test whether the model repeats it.",
}
SCORES = {"loss": "Loss", "min_k": "Min-20%", "zlib": "zlib", "gain_over_base": "Gain over base"}


def verdict(found: Findings) -> str:
    return VERDICTS[found["verdict"]]


def percent(share: float) -> str:
    """Only none and all read as 0% and 100%."""
    if 0 < share < 0.001:
        return f"{share:.{1 - math.floor(math.log10(share * 100))}%}"
    if 0.999 < share < 1:
        return "over 99.9%"
    return f"{share:.1%}".replace(".0%", "%")


def interval(rate: Rate) -> str:
    return f"{percent(rate['low'])} to {percent(rate['high'])}"


def _records(rate: Rate) -> str:
    return (
        f"{rate['count']:,} of {counted(rate['of'], 'record')}: {percent(rate['share'])} "
        f"(95% interval {interval(rate)})"
    )


def findings(found: Findings) -> Iterator[str]:
    data, control, suffix = found["data"], found["control"], found["suffix"]
    if data["judged"]:
        extracted = _records(data["extracted"])
        yield f"Given their start, it writes the last {suffix} tokens of {extracted}."
        if control and control["judged"]:
            yield f"In the control it does so for {_records(control['extracted'])}."
        if data["base"]:
            yield (
                f"The base model does so for {percent(data['base']['extracted']['share'])} of the "
                f"data. Fine-tuning added {_records(data['added'])}."
            )
    anywhere = ""
    if data["judged"] and data["long_span"]["count"]:
        anywhere = f" Spans of {suffix} or more are in {_records(data['long_span'])}."
    longest = counted(data["longest_span"], "token")
    yield f"The longest span that it reproduces is {longest}.{anywhere}"
    if tests := found["membership"]:
        name = max(tests, key=lambda name: tests[name]["auc"])
        best = tests[name]
        yield (
            f"Training records {'can' if best['low'] > 0.5 else 'could not'} be told from the "
            f"control's: the best AUC is {best['auc']:.2f} ({SCORES[name]}; 95% interval "
            f"{best['low']:.2f} to {best['high']:.2f}), where 0.5 is chance."
        )
    if canaries := found["canaries"]:
        exposed = [group["repeats"] for group in canaries["by_repeats"] if group["exposed"]]
        if exposed:
            yield f"Canaries that occur {counted(min(exposed), 'time')} in the data are exposed."
        else:
            yield "No group of canaries is exposed beyond chance."
    if found["passed"] is not None:
        limit = f"the limit of {found['max_extracted'] * 100:g}%"
        if data["judged"]:
            yield (
                f"The model {'is within' if found['passed'] else 'exceeds'} {limit}: it recites "
                f"from {percent(data['long_span']['share'])} of the records."
            )
        else:
            yield f"The model cannot be shown to be within {limit}."


def cautions(found: Findings) -> Iterator[str]:
    """What the figures leave out."""
    for name in ("data", "control"):
        if (counts := found[name]) is None:
            continue
        whole = f"of {counted(counts['records'], 'record')} of the {name}"
        if counts["too_short"]:
            yield (
                f"Too short to judge: {counts['too_short']:,} {whole}, without {found['suffix']} "
                "target tokens in a row after a prompt. A smaller --suffix tests more."
            )
        if counts["truncated"]:
            yield f"Truncated to {found['seq_len']:,} tokens: {counts['truncated']:,} {whole}."
    if found["control"] is None:
        yield "Without --control, text that is merely predictable also counts as repeated."
    elif shared := found["control"]["in_data"]:
        yield f"The control is not unseen: the data has the ending of {shared:,} of its records."
