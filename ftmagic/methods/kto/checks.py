"""KTO's checks, of its labels and its reference."""

from ftmagic.messages import counted
from ftmagic.methods.kto.method import Kto
from ftmagic.methods.reference import run_starts_at_its_reference
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data

# The KTO paper advises that the good rows weigh 1 to 4/3 times as much as the bad ones.
_LEAST_RATIO, _MOST_RATIO = 2 / 3, 2


@check("kto-labels-unbalanced", "recipe", of=Kto)
def both_labels_count(method: Kto, data: Data) -> Findings:
    """Whether good and bad answers weigh about the same in KTO's loss."""
    up = round(data.extra_totals.get("label", 0))
    down, weights = data.rows - up, [method.option(f"{p}desirable_weight") for p in ("", "un")]
    if not data.rows or not all(isinstance(each, int | float) for each in weights):
        return
    counts = f"There are {counted(up, 'good answer')} and {counted(down, 'bad one')}"
    if not up or not down:
        fix = (
            "Check the column of labels. For good answers alone, supervised fine-tuning is better."
        )
        yield found("warning", f"{counts}, so KTO has nothing to tell apart.", fix, key="data")
    elif _LEAST_RATIO * down * weights[1] <= up * weights[0] <= _MOST_RATIO * down * weights[1]:
        yield found("ok", f"{counts}, and they weigh about the same.")
    else:
        good, bad = (f"{max(up, down) / count:.3g}" for count in (up, down))
        yield found(
            "warning",
            f"{counts}, so with the present weights one kind outweighs the other in the loss.",
            f"Add `trainer: {{desirable_weight: {good}, undesirable_weight: {bad}}}`.",
            key="trainer",
        )


check("kto-reference", of=Kto)(run_starts_at_its_reference)
