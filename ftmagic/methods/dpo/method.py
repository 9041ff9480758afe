"""DPO's rows, defaults and figures."""

from collections.abc import Mapping

from ftmagic.methods.reference import PreferenceMethod
from ftmagic.methods.rows import Rows
from ftmagic.records.events import Figure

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
        return ["this loss mixes the pairs of a micro-batch"] * mixes

    @classmethod
    def figures(cls, metrics: Mapping[str, float]) -> list[Figure]:
        right = f"{metrics['accuracy']:.0%} of pairs right"
        return [Figure("Margin", f"{metrics['margin']:.3f}", right)]
