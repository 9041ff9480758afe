"""The panel's rows for a reference and for rewards, in a recipe or in the user's own Trainer."""

from ftmagic.records.events import Setting
from ftmagic.records.facts import Facts, Observed, Plan, Reference, Sampled
from ftmagic.records.wording import counted, listing

# Two passes over one batch agree exactly. Precomputed ones had other batches, and round otherwise.
_NO_DRIFT, _NO_DRIFT_IF_PRECOMPUTED = 0.005, 0.1

REFERENCES: dict[Reference, tuple[str, str]] = {
    "base": ("the base", "the base with the adapter off, which takes no more memory"),
    "start": ("the start", "a frozen copy of the adapter that this run starts from"),
    "precomputed": ("precomputed", "the starting model's log-probabilities, before any update"),
    "model": ("a second model", "a frozen model, held beside the one that is trained"),
}


def method_settings(facts: Facts) -> dict[str, Setting]:
    plan, settings = facts.plan, {}
    if plan and plan.reference:
        settings["reference"] = _reference(plan, facts.observed)
    if plan and plan.method == "grpo":
        settings["rewards"] = _rewards(facts.sampled)
    return settings


def starts_at_its_reference(plan: Plan, observed: Observed) -> bool:
    most = _NO_DRIFT_IF_PRECOMPUTED if plan.reference == "precomputed" else _NO_DRIFT
    return (observed.first_drift or 0) <= most


def _reference(plan: Plan, seen: Observed | None) -> Setting:
    assert plan.reference
    word, why = REFERENCES[plan.reference]
    if not seen or seen.first_drift is None:
        return Setting(asked="auto", planned=word, reason=why)
    is_ln_2 = " = ln 2" * (round(seen.losses[0], 3) == 0.693)
    return Setting(
        asked="auto",
        planned=word,
        reason=why,
        observed=word if starts_at_its_reference(plan, seen) else "another model",
        detail=f"first loss {seen.losses[0]:.3f}{is_ln_2}",
    )


def _rewards(sampled: Sampled | None) -> Setting:
    why = "only differences among the completions of one prompt teach"
    if not sampled:
        return Setting(asked="as given", planned="they differ", reason=why)
    figures = (f"{r.name} {r.mean:.3g} ± {r.spread:.2g}" for r in sampled.rewards)
    return Setting(
        asked="as given",
        planned="they differ",
        reason=why,
        observed="they differ" if sampled.tied_groups < sampled.groups else "all tied",
        detail=f"{listing(figures)}, in {counted(sampled.groups, 'group')} of "
        f"{sampled.group_size}; {sampled.cut_off_share:.0%} cut off",
    )
