"""`Report`: the preflight panel as an object."""

from typing import Any

from ftmagic.api.views.panel import panel_view
from ftmagic.api.views.rendering import Displayed, View
from ftmagic.host.survey import survey_host
from ftmagic.messages import Finding, FtmagicError
from ftmagic.records.events import Ended, Preflight, RunState, Setting
from ftmagic.records.facts import Facts
from ftmagic.records.report import passed, report_dict


class Report(Displayed):
    """What was asked, planned and observed, and what the checks found."""

    def __init__(self, state: RunState) -> None:
        self._state = state

    @property
    def ok(self) -> bool:
        """Whether the checks ran to their end without an error."""
        return passed(self._state)

    @property
    def settings(self) -> dict[str, Setting]:
        """Each as `asked`, `planned` and `observed`, with its `reason`."""
        return dict(self._state.preflight.settings)

    @property
    def findings(self) -> list[Finding]:
        """Each with its `id`, `level`, `message`, `evidence`, `fix` and the recipe's `line`."""
        return self._state.findings

    def to_dict(self) -> dict[str, Any]:
        """What the command line prints with `--json`."""
        return report_dict(self._state)

    def _view(self) -> View:
        return panel_view(self._state)


def failure_report(error: FtmagicError) -> Report:
    """For a recipe or data that was refused before there was a run to report on."""
    preflight = Preflight(facts=Facts(host=survey_host()), settings={}, findings=[])
    ended = Ended(status="failed", failures=error.findings)
    return Report(RunState("", "plan", "", preflight, ended=ended))
