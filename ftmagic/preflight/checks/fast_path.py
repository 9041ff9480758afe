"""The fast path, against the stock one."""

from ftmagic.preflight.settings.observed import agreement
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.costs import SPEEDUPS, TECHNIQUES, Comparison
from ftmagic.records.facts import Plan


@check("fast-path-differs")
def gradients_are_the_stock_ones(comparison: Comparison, plan: Plan) -> Findings:
    """Whether the fast path gives the stock path's loss and gradients on this model."""
    for technique, why in comparison.refused.items():
        yield found(
            "fixed", f"Left one technique out of the fast path ({TECHNIQUES[technique]}): {why}."
        )
    if comparison.difference is not None:
        closeness = agreement(comparison.difference, plan.precision)
        yield found("ok", f"Loss and gradients are {closeness}.")


@check("speedup-failed")
def failed_speedups_are_told(failed_speedups: dict[str, str]) -> Findings:
    """Whether a speed-up failed, and the run went on without it."""
    for name, error in failed_speedups.items():
        message = f"A speed-up failed ({SPEEDUPS[name]}), so the run goes on without it."
        yield found("fixed", message, evidence=error)
