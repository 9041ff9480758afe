"""The rows and defaults of supervised fine-tuning."""

from pydantic import JsonValue

from ftmagic.methods.method import Method, Rows
from ftmagic.records.costs import Technique


class Sft(Method):
    name = "sft"
    title = "supervised fine-tuning"
    learns_from = "answers"
    rows = Rows(
        "answers",
        {
            "a prompt and its answer": ("prompt", "completion"),
            "a conversation": ("messages",),
            "plain text": ("text",),
            "an image and its answer": ("image", "completion"),
        },
    )
    lora_rate, narrow_rate = 2e-4, 2e-3
    own_keys = ("train_on", "strategy")
    is_supervised = True

    def config_fields(self) -> dict[str, JsonValue]:
        return super().config_fields() | {"dataset_kwargs": {"skip_prepare_dataset": True}}

    @property
    def has_dropout(self) -> bool:
        return True

    def stock_only(self) -> dict[Technique, str]:
        is_usual = self.options.get("loss_type", "nll") == "nll"
        why = "`loss_type` is left to TRL"
        return {} if is_usual else {"labelled_head": why, "packing": why}
