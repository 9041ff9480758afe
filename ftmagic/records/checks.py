"""What a check is, and the helpers with which it words a finding.

A check is a generator of findings. Its parameters name the facts that it reads, and so say whether
it is for recipes, for Trainers or for the host. Its docstring says what it establishes. It yields
nothing where it does not apply. Two checks share an id where one fault is seen in two ways.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from ftmagic.messages import Finding, Level, Occurrences, counted
from ftmagic.records.data import HARMFUL_FAULTS, Data, Fault
from ftmagic.records.facts import Route

_EVERYWHERE = {"route", "ignore", "host", "device", "storage"}
_OF_A_RUN = {*_EVERYWHERE, "method", "model", "data", "plan", "embeddings", "sampled", "observed"}
_FACTS_BY_ROUTE: dict[Route, set[str]] = {
    "recipe": {
        *(*_OF_A_RUN, "recipe", "sources", "options", "resume"),
        *("comparison", "failed_speedups", "answers"),
    },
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
    of: type = object
    """The class of the methods that it is for."""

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
    id: str, *only: Route, can_be_ignored: bool = True, of: type = object
) -> Callable[[CheckFunction], CheckFunction]:
    """A check that cannot be ignored is of a fault that crashes, so no trial step follows it."""

    def register(function: CheckFunction) -> CheckFunction:
        CHECKS.append(Check(id, function, can_be_ignored, only, of))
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


def crashes(findings: Collection[Finding], route: Route) -> bool:
    fatal = {each.id for each in CHECKS if route in each.routes and not each.can_be_ignored}
    return any(finding.level == "error" and finding.id in fatal for finding in findings)


def harmful_rows(data: Data, fault: Fault, which: str, fix: str, key: str | None = None) -> Draft:
    """`which` follows "3 rows". Where most rows go, the recipe is more likely wrong than they."""
    rows = data.having(fault)
    if fault not in data.left_out_for:
        message = f"The data has {counted(rows.count, 'row')} {which}."
        return found("warning", message, fix, evidence=rows, key=key)
    return found(
        "error" if rows.count > data.rows else "warning",
        f"Left out {counted(rows.count, 'row')} {which}.",
        f"{fix} To train on them as they are, add `ignore: [{HARMFUL_FAULTS[fault]}]`.",
        evidence=rows,
        key=key,
    )
