"""What the kernel has to say of a recipe before any row is read."""

from collections.abc import Iterator
from contextlib import contextmanager

from ftmagic.host.secrets import scrubbed
from ftmagic.host.stale import restart_advice
from ftmagic.messages import DataError, Finding, FtmagicError
from ftmagic.recipe.recipe import Recipe, notes_of
from ftmagic.records.facts import Facts

_STALE = "notebook-install-broken"
_ENDS_WITH_THE_KERNEL = Finding(
    id="output-lost",
    level="warning",
    message="Databricks lets a process use this `output` only while the kernel that started it "
    "lives. If the kernel ends, this run stops too, and running the cell again resumes it.",
    fix="To train without a notebook attached, run the cell as a job.",
)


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
