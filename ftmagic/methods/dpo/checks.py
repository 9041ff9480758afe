"""DPO: its pairs, and its reference."""

from ftmagic.messages import counted
from ftmagic.methods.dpo.method import Dpo
from ftmagic.methods.reference import run_starts_at_its_reference
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Route


@check("dpo-pairs-equal", of=Dpo)
def pairs_differ(data: Data, route: Route) -> Findings:
    """Whether a pair's two answers are equal, or become equal when cut."""
    equal, when_cut = data.having("pair_equal"), data.having("pair_equal_cut")
    is_most = equal.count + when_cut.count > (data.rows_seen + data.rows_dropped) / 2
    left_out = " They are left out." * (route == "recipe")
    if equal:
        yield found(
            "error" if is_most else "warning",
            f"Both answers are the same in {counted(equal.count, 'pair')}, which teaches nothing."
            f"{left_out}",
            "Check that `chosen` and `rejected` are two columns, and remove those rows.",
            evidence=equal,
        )
    if when_cut:
        yield found(
            "error" if is_most else "warning",
            f"In {counted(when_cut.count, 'pair')} the answers differ only past the cut at "
            f"{data.max_length:,} tokens.{left_out}",
            "Raise `max_length`.",
            evidence=when_cut,
            key="max_length",
        )
    if data.kind == "pairs" and not equal and not when_cut:
        yield found("ok", "The answers of each pair differ, also as they are cut.")


check("dpo-reference", of=Dpo)(run_starts_at_its_reference)
