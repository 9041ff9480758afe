"""What a check is, and running them all.

A check is a generator of findings. Its parameters name the facts that it reads, and so say whether
it is for recipes, for Trainers or for the host. Its docstring says what it establishes. It yields
nothing where it does not apply. Two checks share an id where one fault is seen in two ways.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from ftmagic.recipe.schema import Recipe
from ftmagic.records.facts import Facts, Route
from ftmagic.records.findings import Finding, Level, Occurrences
from ftmagic.records.wording import did_you_mean

_EVERYWHERE = {"route", "ignore", "host", "device", "storage"}
_OF_A_RUN = {*_EVERYWHERE, "model", "data", "plan", "embeddings", "sampled", "observed"}
_FACTS_BY_ROUTE: dict[Route, set[str]] = {
    "recipe": {*_OF_A_RUN, "recipe", "options", "resume", "comparison"},
    "trainer": {*_OF_A_RUN, "trainer", "no_trial"},
    "host": {*_EVERYWHERE, "installation"},
}


class Draft(Finding):
    """A finding as a check yields it, with a cure for each kind of reader."""

    in_code: str = ""


Findings = Iterator[Draft]
CheckFunction = Callable[..., Findings]


@dataclass(frozen=True)
class Check:
    id: str
    function: CheckFunction
    can_be_ignored: bool
    only: tuple[Route, ...]

    @cached_property
    def needs(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)

    @cached_property
    def requires(self) -> set[str]:
        """A fact whose parameter has a default may be absent."""
        parameters = inspect.signature(self.function).parameters.values()
        return {each.name for each in parameters if each.default is each.empty}

    @cached_property
    def routes(self) -> list[Route]:
        possible = (route for route, facts in _FACTS_BY_ROUTE.items() if facts >= self.requires)
        return [route for route in possible if route in self.only or not self.only]

    @property
    def question(self) -> str:
        return inspect.getdoc(self.function) or ""


CHECKS: list[Check] = []


def check(
    id: str, *only: Route, can_be_ignored: bool = True
) -> Callable[[CheckFunction], CheckFunction]:
    """A check that cannot be ignored is of a fault that crashes, so no trial step follows it."""

    def register(function: CheckFunction) -> CheckFunction:
        CHECKS.append(Check(id, function, can_be_ignored, only))
        return function

    return register


def found(
    level: Level,
    message: str,
    fix: str = "",
    *,
    in_code: str = "",
    evidence: str | Occurrences = "",
    key: str | None = None,
) -> Draft:
    """`in_code` takes the place of `fix` for a reader who has no recipe."""
    if isinstance(evidence, Occurrences):
        more = evidence.count - len(evidence.examples)
        evidence = "; ".join([*evidence.examples, *([f"and {more:,} more"] if more else [])])
    return Draft(
        id="", level=level, message=message, fix=fix, in_code=in_code, evidence=evidence, key=key
    )


def run_checks(
    facts: Facts, recipe: Recipe | None = None, ignore: Collection[str] = ()
) -> list[Finding]:
    ignore = recipe.ignore if recipe else ignore
    known = {"recipe": recipe, "ignore": ignore, **dict(facts)}
    findings = []
    for each in (each for each in CHECKS if facts.route in each.routes):
        if any(known[name] is None for name in each.requires):
            findings.append(Finding(id=each.id, level="not_checked", message=each.question))
        else:
            drafts = each.function(*(known[name] for name in each.needs))
            findings += [_finished(draft, each, facts, ignore) for draft in drafts]
    return findings


def crashes(findings: Collection[Finding], route: Route) -> bool:
    fatal = {each.id for each in CHECKS if route in each.routes and not each.can_be_ignored}
    return any(finding.level == "error" and finding.id in fatal for finding in findings)


def _finished(draft: Draft, source: Check, facts: Facts, ignore: Collection[str]) -> Finding:
    fields = draft.model_dump() | {"id": source.id}
    if facts.route != "recipe":
        fields |= {"fix": draft.in_code or draft.fix, "key": None}
    if "data" in source.needs and facts.data and facts.data.examined:
        fields["message"] += f" ({facts.data.examined:,} rows were examined.)"
    if source.can_be_ignored and source.id in ignore and draft.level in ("error", "warning"):
        fields |= {"level": "warning", "ignored": True}
    return Finding.model_validate(fields)


@check("ignore-unknown")
def ignored_ids_exist(ignore: Collection[str], route: Route) -> Findings:
    """Whether each id under `ignore` is that of a check which can be let pass."""
    ids = {each.id for each in CHECKS}
    for id in ignore:
        named = [each for each in CHECKS if each.id == id and route in each.routes]
        if id not in ids:
            fix = did_you_mean(id, ids) or "Copy the id that stands beside the finding."
            yield found("warning", f"`ignore` lists `{id}`, which is no check.", fix, key="ignore")
        elif named and not any(each.can_be_ignored for each in named):
            message = f"`ignore` lists `{id}`, but no run can start while that fails."
            yield found("warning", message, "Remove it from the list.", key="ignore")
