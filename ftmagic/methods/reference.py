"""What the methods share that keep the model near a frozen reference."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import JsonValue

from ftmagic.methods.method import Method
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.events import Evaluated, Setting
from ftmagic.records.facts import Facts, Observed, Plan, Reference, Route
from ftmagic.records.trainer import OwnTrainer

# Two passes over one batch agree exactly. Precomputed ones had other batches, and round otherwise.
_NO_DRIFT, _NO_DRIFT_IF_PRECOMPUTED = 0.005, 0.1


REFERENCES: dict[Reference, tuple[str, str]] = {
    "base": ("the base", "the base with the adapter off, which takes no more memory"),
    "start": ("the start", "a frozen copy of the adapter that this run starts from"),
    "precomputed": ("precomputed", "the starting model's log-probabilities, before any step"),
    "model": ("a second model", "a frozen model, held beside the one that is trained"),
}


class ReferenceMethod(Method):
    def reference(self, *, continues: bool) -> Reference | None:
        if not self.option("beta"):
            return None
        return "model" if not self.has_lora else "start" if continues else "base"

    @classmethod
    def settings(cls, facts: Facts) -> dict[str, Setting]:
        plan = facts.plan
        return {"reference": _reference(plan, facts.observed)} if plan and plan.reference else {}


class PreferenceMethod(ReferenceMethod):
    """A method whose answers are known beforehand, so that the reference's log-probabilities can be
    too."""

    narrow_rate, fall_with_width = 1e-3, 1.5
    judged_by, metric = "accuracy", "preference_accuracy"
    base_words = "it is its own reference, and so prefers neither way"
    defaults: ClassVar[Mapping[str, JsonValue]] = {"beta": 0.1, "precompute_ref_log_probs": False}
    own_keys = ("strategy",)
    evaluates_in_trial = True

    @classmethod
    def row_scores(cls, point: Evaluated, rows: int) -> list[float]:
        right = round(point.metrics["accuracy"] * rows)
        return [1.0] * right + [0.0] * (rows - right) if point.step else [0.5] * rows

    def config_fields(self) -> dict[str, JsonValue]:
        # Without adapters, TRL would otherwise load the model a second time.
        precomputes = not (self.has_lora or self.is_sharded)
        return super().config_fields() | {"precompute_ref_log_probs": precomputes}

    def reference(self, *, continues: bool) -> Reference | None:
        usual = super().reference(continues=continues)
        is_precomputed = self.option("precompute_ref_log_probs") or not self.has_lora
        # A model is sharded only as training begins, when a resumed one has moved on already.
        return "precomputed" if usual and is_precomputed and not self.is_sharded else usual


def starts_at_its_reference(plan: Plan, observed: Observed) -> bool:
    most = _NO_DRIFT_IF_PRECOMPUTED if plan.reference == "precomputed" else _NO_DRIFT
    return (observed.first_drift or 0) <= most


def run_starts_at_its_reference(plan: Plan, observed: Observed, route: Route) -> Findings:
    """Whether the reference is the model that the run starts from, so that rewards start at 0."""
    if not plan.reference or observed.first_drift is None:
        return
    first, what = f"The first loss is {observed.losses[0]:.3f}", REFERENCES[plan.reference][1]
    if starts_at_its_reference(plan, observed):
        evaluated = (
            " Evaluation works between steps." if observed.evaluated_loss is not None else ""
        )
        yield found("ok", f"{first}: the reference is {what}.{evaluated}")
        return
    yield found(
        "error" if route == "recipe" else "warning",
        f"{first}, and rewards are {observed.first_drift:.2g} before any step. So the model "
        f"does not start as its reference, which is {what}.",
        "Remove `disable_dropout` from under `trainer`, or set `fast_path: off`.",
        in_code="Leave `ref_model` out, and load an earlier adapter with `is_trainable=True`: with "
        "PEFT, `ref_model is None` is normal. If another reference is meant, ignore this.",
    )


def _reference(plan: Plan, seen: Observed | None) -> Setting:
    assert plan.reference
    word, why = REFERENCES[plan.reference]
    if not seen or seen.first_drift is None:
        return Setting(asked="auto", planned=word, reason=why)
    is_ln_2 = " = ln 2" if round(seen.losses[0], 3) == 0.693 else ""
    return Setting(
        asked="auto",
        planned=word,
        reason=why,
        observed=word if starts_at_its_reference(plan, seen) else "another model",
        detail=f"first loss {seen.losses[0]:.3f}{is_ln_2}",
    )


@check("gc-partial-dpo", can_be_ignored=False, of=ReferenceMethod)
def all_layers_or_none(trainer: OwnTrainer) -> Findings:
    """Whether a choice of layers meets a trainer with a reference, where TRL undoes it."""
    if trainer.recomputes_some:
        yield found(
            "error",
            "TRL switches checkpointing off and on again in each step, and then hands "
            "`every_n_layers` or `selective` to a function that does not take them.",
            "Remove them from the checkpointing options. A `%%finetune` recipe can choose layers.",
        )
