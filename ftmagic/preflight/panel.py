"""All that the panel says of a recipe: first from its text, and then from the facts so far."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ftmagic.host.secrets import scrubbed
from ftmagic.host.versions import restart_advice
from ftmagic.messages import DataError, Finding, FtmagicError
from ftmagic.preflight.checks import run_checks
from ftmagic.preflight.settings import describe_settings
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.recipe import Recipe, lines_of, notes_of
from ftmagic.records.events import Preflight
from ftmagic.records.facts import Facts

_STALE = "notebook-install-broken"
_ENDS_WITH_THE_KERNEL = Finding(
    id="output-lost",
    level="warning",
    message="Databricks lets a process use this `output` only while the kernel that started it "
    "lives. If the kernel ends, this run stops too, and running the cell again resumes it.",
    fix="To train without a notebook attached, run the cell as a job.",
)


def preflight_of(recipe: Recipe, facts: Facts, lines: Mapping[str, int] | None = None) -> Preflight:
    """`lines` has the keys' places in the cell, for a recipe that was not read from it here."""
    findings = locate(run_checks(facts, recipe), lines or lines_of(recipe))
    return Preflight(facts=facts, settings=describe_settings(recipe, facts), findings=findings)


def first_notes(recipe: Recipe, facts: Facts, *, background: bool) -> list[Finding]:
    # They quote the recipe's comments, and are stored with the run.
    notes = [
        each.model_copy(update={"message": scrubbed(each.message), "fix": scrubbed(each.fix)})
        for each in notes_of(recipe)
    ]
    if stale := restart_advice():
        notes.append(Finding(id=_STALE, level="warning", message=stale))
    if background and facts.storage and facts.storage.needs_the_kernel:
        notes.append(_ENDS_WITH_THE_KERNEL)
    return notes


@contextmanager
def explained_by_notes(notes: list[Finding]) -> Iterator[None]:
    """Where reading the rows fails there is no panel, and a note may hold the cause."""
    try:
        yield
    except DataError as error:
        error.args = ("\n".join(map(str, [error, *notes])),)
        error.findings = [*error.findings, *notes]
        raise
    except FtmagicError:
        raise
    except Exception as error:
        if stale := next((each for each in notes if each.id == _STALE), None):
            raise FtmagicError(stale.message, id=_STALE) from error
        raise
