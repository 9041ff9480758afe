"""DPO's rows, defaults, figures and checks."""

from collections.abc import Mapping

from ftmagic.messages import counted
from ftmagic.methods.method import Rows
from ftmagic.methods.reference import PreferenceMethod, run_starts_at_its_reference
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.events import Figure
from ftmagic.records.facts import Route

_MIXING_LOSSES = ("aot", "aot_unpaired", "sft")


class Dpo(PreferenceMethod):
    name = "dpo"
    title = "DPO"
    learns_from = "better and worse answers"
    narrow_rate, fall_with_width = 1.5e-3, 1.7
    rows = Rows(
        "pairs",
        {
            "a prompt and two answers": ("prompt", "chosen", "rejected"),
            "a conversation and two answers": ("messages", "chosen", "rejected"),
        },
    )
    row_noun = "pair"

    def accumulation_effects(self) -> list[str]:
        losses = self.option("loss_type")
        listed = losses if isinstance(losses, list) else [losses]
        mixes = any(each in _MIXING_LOSSES for each in listed)
        return ["this loss mixes the pairs of a micro-batch"] if mixes else []

    @classmethod
    def figures(cls, metrics: Mapping[str, float]) -> list[Figure]:
        right = f"{metrics['accuracy']:.0%} of pairs right"
        return [Figure("Margin", f"{metrics['margin']:.3f}", right)]


@check("dpo-pairs-equal", of=Dpo)
def pairs_differ(data: Data, route: Route) -> Findings:
    """Whether a pair's two answers are equal, or become equal when cut."""
    equal, when_cut = data.having("pair_equal"), data.having("pair_equal_cut")
    is_most = equal.count + when_cut.count > (data.rows_seen + data.rows_dropped) / 2
    left_out = " They are left out." if route == "recipe" else ""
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
