"""The results that the API returns for reading: `Report`, `Evaluation`, `Threshold` and so on."""

import math
from typing import TYPE_CHECKING, Any

from ftmagic.api.views.blocks import (
    Rows,
)
from ftmagic.api.views.panel import host_rows, panel_view
from ftmagic.api.views.rendering import Displayed, View
from ftmagic.api.views.scores import by_part, evaluation_note
from ftmagic.api.views.thresholds import threshold_view
from ftmagic.host.survey import survey_host
from ftmagic.messages import Finding, FtmagicError
from ftmagic.records.events import Ended, Preflight, RunState, Setting, passed, report_dict
from ftmagic.records.facts import Facts
from ftmagic.records.host import Host, RuntimeName
from ftmagic.records.scores import Score, Scores
from ftmagic.records.thresholds import Proof

if TYPE_CHECKING:
    import pandas as pd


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
        """Each setting as `asked`, `planned` and `observed`, with its `reason`."""
        return dict(self._state.preflight.settings)

    @property
    def findings(self) -> list[Finding]:
        """Each finding with its `id`, `level`, `message`, `evidence`, `fix` and the recipe's
        `line`."""
        return self._state.findings

    def to_dict(self) -> dict[str, Any]:
        """What the command line prints with `--json`."""
        return report_dict(self._state)

    def _view(self) -> View:
        return panel_view(self._state)


def failure_report(error: FtmagicError) -> Report:
    """The report for a recipe or data that was refused before there was a run to report on."""
    preflight = Preflight(facts=Facts(host=survey_host()), settings={}, findings=[])
    ended = Ended(status="failed", failures=error.findings)
    return Report(RunState("", "plan", "", preflight, ended=ended))


class Evaluation(Displayed):
    """Scores with their 95% intervals. Displayed, it says whether the tuning helped."""

    def __init__(self, scores: Scores) -> None:
        self._scores, self._rows, self._summary = scores, scores.rows, scores.summary
        self._note = evaluation_note(scores)

    @property
    def rows(self) -> "pd.DataFrame":
        """A DataFrame with each row's `input`, its `reference` and each model's answer.

        `right` says whether the tuned model is right. Text and numbers have a `score` instead. With
        `against`, `gain` says by how much the row got better.
        """
        import pandas as pd

        return pd.DataFrame(
            {"input": row.input, "reference": row.reference, **row.answers}
            | ({"score": row.score} if row.right is None else {"right": row.right})
            | ({"gain": row.gain} if self._summary.difference else {})
            for row in self._rows
        )

    @property
    def by_label(self) -> "pd.DataFrame":
        """A DataFrame with the number of `rows`, `precision`, `recall` and `f1` of each label or
        tag.

        The other models' scores are in columns such as `base_f1`.
        """
        return self._by_part("label", ("label", "tags"))

    @property
    def by_field(self) -> "pd.DataFrame":
        """The scores of `by_label` for each field of JSON answers, over the rows that fill it."""
        return self._by_part("field", ("json",))

    def _by_part(self, noun: str, kinds: tuple[str, ...]) -> "pd.DataFrame":
        import pandas as pd

        sides = self._rows[0].answers if self._rows and self._summary.answers in kinds else {}
        parts = {side: by_part(self._scores, side) for side in sides}
        own = parts.pop("tuned", {})
        table = pd.DataFrame(
            [(each.due, each.precision, each.recall, each.f1) for each in own.values()],
            pd.Index(list(own), name=noun),
            ["rows", "precision", "recall", "f1"],
        )
        for side, theirs in parts.items():
            table[f"{side}_f1"] = [theirs[name].f1 if name in theirs else 0.0 for name in own]
        return table

    @property
    def scores(self) -> "pd.DataFrame":
        """A DataFrame with a row for each metric, and a column for each model.

        Columns such as `tuned_low` and `tuned_high` hold the intervals.
        """
        import pandas as pd

        columns = {
            side + ending: {name: getattr(score, part) for name, score in scores.items()}
            for part, ending in (("value", ""), ("low", "_low"), ("high", "_high"))
            for side, scores in self._summary.scores.items()
        }
        return pd.DataFrame(columns).rename_axis("metric")

    def to_dict(self) -> dict[str, Any]:
        """The scores as a dict with `answers`, `rows`, `metric` and `summary`.

        `tuned`, `base`, `baseline`, `constant` and `against` hold each metric's `value`, `low` and
        `high`. `against` also has its `name`, and the main metric's `difference`, `low` and `high`.
        """

        def plain(score: Score) -> dict[str, float | None]:
            return {key: None if math.isnan(n) else n for key, n in score}

        summary = self._summary
        sides: dict[str, dict[str, object]] = {
            side: {name: plain(score) for name, score in summary.scores.get(side, {}).items()}
            for side in ("tuned", "base", "baseline", *summary.scores)
        }
        if summary.difference:
            gap = plain(summary.difference)
            sides["against"] |= {"name": summary.against, "difference": gap.pop("value"), **gap}
        about = {"answers": summary.answers, "rows": summary.rows, "metric": summary.metric}
        return about | {"summary": self._note.verdict.sentence} | sides

    def _view(self) -> View:
        return self._note


class Threshold(Displayed):
    """A confidence from which a run's answers keep a promise. Displayed, it states the promise."""

    def __init__(self, proof: Proof, kind: str) -> None:
        self._proof, self._kind = proof, kind

    @property
    def name(self) -> str:
        """A name such as `accuracy=0.98`, under which the run stores the threshold.

        The argument `threshold` takes this name too.
        """
        return self._proof.name

    @property
    def value(self) -> float:
        """The least confidence at which a row is answered."""
        return self._proof.gate.least_confidence or 0.0

    @property
    def coverage(self) -> float:
        """The share of the labelled rows that were answered."""
        return self._proof.coverage

    @property
    def curve(self) -> "pd.DataFrame":
        """A DataFrame with the `coverage` and the promised metric at about 100 values of
        `threshold`.

        `low` is the metric's lower bound, for that threshold alone.
        """
        import pandas as pd

        table = pd.DataFrame([each.model_dump() for each in self._proof.curve])
        return table.rename(columns={"score": self._proof.metric})

    def to_dict(self) -> dict[str, Any]:
        """`name`, `value`, `coverage`, the labelled `rows`, and the promise as `summary`."""
        about = {"name": self.name, "value": self.value, "coverage": self.coverage}
        return about | {"rows": self._proof.rows, "summary": self._proof.promise}

    def _view(self) -> View:
        return threshold_view(self._proof, self._kind)


class Environment(Displayed):
    """The host and its machine. Displayed, it shows what `%finetune env` does."""

    def __init__(self, host: Host) -> None:
        self._host = host

    @property
    def runtime(self) -> RuntimeName:
        """`databricks`, `colab`, `kaggle` or `local`."""
        return self._host.runtime.name

    @property
    def evidence(self) -> list[str]:
        """The signals from which `runtime` was detected."""
        return list(self._host.runtime.evidence)

    def to_dict(self) -> dict[str, Any]:
        """The runtime, its evidence, the GPUs, the versions and what the host has set."""
        host = self._host.model_dump(mode="json")
        runtime = host.pop("runtime")
        return {"runtime": runtime.pop("name"), **runtime, **host}

    def _view(self) -> View:
        return View(Rows(host_rows(self._host)))


def environment() -> Environment:
    """The notebook service and machine that this code runs on."""
    return Environment(survey_host())
