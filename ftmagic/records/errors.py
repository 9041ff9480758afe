"""Expected failures: each names its cause and its cure, and shows no traceback in a notebook."""

from collections.abc import Sequence

from ftmagic.records.findings import Finding
from ftmagic.records.wording import counted


class FtmagicError(Exception):
    """The base of every failure that ftmagic expects. Anything else is a bug."""

    findings: list[Finding]
    _default_id = "failed"

    def __init__(self, message: str, fix: str = "", *, id: str = "", evidence: str = "") -> None:
        super().__init__(f"{message} {fix}".rstrip())
        self.findings = [
            Finding(
                id=id or self._default_id,
                level="error",
                message=message,
                fix=fix,
                evidence=evidence,
            )
        ]

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines alone, and the cell still fails, which stops Run All.
        return f"{type(self).__name__}: {self}".splitlines()


class RecipeError(FtmagicError):
    """Every mistake in a recipe; `findings` holds them one by one."""

    _default_id = "recipe-mistake"


def recipe_error(mistakes: Sequence[Finding]) -> RecipeError:
    ordered = sorted(mistakes, key=lambda mistake: mistake.line or 0)
    listed = "".join(f"\n  {mistake}" for mistake in ordered)
    error = RecipeError(f"The recipe has {counted(len(ordered), 'mistake')}:{listed}")
    error.findings = ordered
    return error


class DataError(FtmagicError):
    """A source that cannot be read as rows to train on."""

    _default_id = "data-unreadable"
