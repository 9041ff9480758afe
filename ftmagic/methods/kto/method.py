"""KTO's rows, defaults, figures and checks."""

from collections.abc import Iterator, Mapping

from pydantic import JsonValue

from ftmagic.messages import Finding, counted, mistake
from ftmagic.methods.method import ExtraColumn, Rows
from ftmagic.methods.reference import PreferenceMethod, run_starts_at_its_reference
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.events import Figure

_UP = ("true", "1", "1.0", "+1", "yes", "up", "thumbs up", "thumbs_up", "good", "👍")
_DOWN = ("false", "0", "0.0", "-1", "-1.0", "no", "down", "thumbs down", "thumbs_down", "bad", "👎")

LABEL = ExtraColumn(
    role="label",
    title="Thumbs up",
    names=("label", "kto_tag", "thumbs_up", "thumbs", "feedback", "liked"),
    read=lambda text: 1.0 if text.lower() in _UP else 0.0 if text.lower() in _DOWN else None,
    expects="`true` or 1 for a good answer, and `false` or 0 for a bad one",
)

# The KTO paper advises that the good rows weigh 1 to 4/3 times as much as the bad ones.
_LEAST_RATIO, _MOST_RATIO = 2 / 3, 2


class Kto(PreferenceMethod):
    name = "kto"
    title = "KTO"
    learns_from = "thumbs up and down"
    rows = Rows(
        "answers",
        {
            "a prompt, an answer and its label": ("prompt", "completion", "label"),
            "a conversation and its label": ("messages", "label"),
        },
        extras=(LABEL,),
        train_on="last_answer",  # which is the one that the label is about
        has_good_answer=lambda row: bool(row["extras"]["label"]),
    )
    defaults = {
        **PreferenceMethod.defaults,
        "loss_type": "kto",
        "desirable_weight": 1.0,
        "undesirable_weight": 1.0,
    }

    def config_fields(self) -> dict[str, JsonValue]:
        # TRL refuses micro-batches of one row. Here the KL term is over the whole step.
        return super().config_fields() | {"per_device_train_batch_size": 2}

    def mistakes(self) -> Iterator[Finding]:
        losses = ("kto", "apo_zero_unpaired")
        if (loss := self.option("loss_type")) not in losses:
            message = f"`trainer.loss_type` must be `{losses[0]}` or `{losses[1]}` in KTO."
            yield mistake("trainer.loss_type", message)
        elif loss == "kto" and self.batch_size < 2:
            message = "KTO compares each prompt with another row's answer, and a step has one row."
            yield mistake("batch_size", message, "Set `batch_size` to 2 or more.")

    @classmethod
    def figures(cls, metrics: Mapping[str, float]) -> list[Figure]:
        return [Figure("Margin", f"{metrics['margin']:.3f}", f"KL {metrics['kl']:.3f}")]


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
