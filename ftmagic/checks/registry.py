"""What a check is, and running them all.

A check is a generator of findings. Its parameters name the facts that it reads, and its
docstring says what it establishes. It yields nothing where it does not apply.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ftmagic.recipe.schema import Recipe
from ftmagic.records.facts import Facts, Tally
from ftmagic.records.findings import Finding, Level
from ftmagic.records.wording import did_you_mean

Findings = Iterator[Finding]
CheckFunction = Callable[..., Findings]


@dataclass(frozen=True)
class Check:
    id: str
    function: CheckFunction
    can_be_ignored: bool

    @property
    def needs(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)

    @property
    def question(self) -> str:
        return inspect.getdoc(self.function) or ""


CHECKS: dict[str, Check] = {}


def check(id: str, *, can_be_ignored: bool = True) -> Callable[[CheckFunction], CheckFunction]:
    def register(function: CheckFunction) -> CheckFunction:
        CHECKS[id] = Check(id, function, can_be_ignored)
        return function

    return register


def found(
    level: Level, message: str, fix: str = "", *, evidence: str | Tally = "", key: str | None = None
) -> Finding:
    """A finding for a check to yield. The check's id is filled in when it runs."""
    if isinstance(evidence, Tally):
        more = evidence.count - len(evidence.examples)
        evidence = "; ".join([*evidence.examples, *([f"and {more:,} more"] if more else [])])
    return Finding(id="", level=level, message=message, fix=fix, evidence=evidence, key=key)


def run_checks(recipe: Recipe, facts: Facts) -> list[Finding]:
    known = {"recipe": recipe, **dict(facts)}
    findings = []
    for each in CHECKS.values():
        if any(known[name] is None for name in each.needs):
            findings.append(Finding(id=each.id, level="not_checked", message=each.question))
            continue
        for finding in each.function(*(known[name] for name in each.needs)):
            changes: dict[str, object] = {"id": each.id}
            is_ignored = each.can_be_ignored and each.id in recipe.ignore
            if is_ignored and finding.level in ("error", "warning"):
                changes |= {"level": "warning", "ignored": True}
            findings.append(finding.model_copy(update=changes))
    return findings


@check("ignore-unknown")
def ignored_ids_exist(recipe: Recipe) -> Findings:
    """Whether each id under `ignore` is that of a check which can be let pass."""
    for id in recipe.ignore:
        if id not in CHECKS:
            fix = did_you_mean(id, CHECKS) or "Copy the id that stands beside the finding."
            yield found("warning", f"`ignore` lists `{id}`, which is no check.", fix, key="ignore")
        elif not CHECKS[id].can_be_ignored:
            message = f"`ignore` lists `{id}`, but no run can start while that fails."
            yield found("warning", message, "Remove it from the list.", key="ignore")
