"""What `predict` says once it is done."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.rendering import Note
from ftmagic.inference.calibration import Calibration
from ftmagic.messages import counted, duration
from ftmagic.serving.outputs import Output

_MOST_REASONS = 4


def predictions_note(
    count: int,
    seconds: float,
    output: Output,
    troubles: Mapping[tuple[bool, str], int],
    calibration: Calibration | None,
    more: Sequence[tuple[str, str]],
) -> Note:
    """`troubles` counts the rows by whether they are null, and why."""
    rows = [("Answers", output.description)]
    if output.labels:
        unknown = "not checked, since the run has no evaluation set"
        rows.append(("Confidence", str(calibration or unknown)))
    alike, first = Counter[tuple[bool, str]](), dict[tuple[bool, str], str]()
    for (is_null, reason), times in troubles.items():
        alike[key := (is_null, re.sub(r"\d[\d,]*", "", reason))] += times
        first.setdefault(key, reason)
    for key, times in alike.most_common(_MOST_REASONS):
        label = "Null" if key[0] else "Cut short"
        rows.append((label, f"{counted(times, 'row')}{', such as' * (times > 1)}: {first[key]}"))
    nulls = sum(times for (is_null, _), times in troubles.items() if is_null)
    share = f"{count - nulls:,} of " * bool(nulls) + counted(count, "row")
    verdict = Verdict(
        "warning" if troubles else "ok", "Predicted", f"{share} in {duration(seconds)}."
    )
    return Note(verdict, rows=[*rows, *more])
