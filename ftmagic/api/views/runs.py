"""Lists of runs, in which those of one name are told apart by their settings."""

from collections.abc import Sequence

from ftmagic.api.views.blocks import Table, Verdict
from ftmagic.api.views.overlay import held_out_score, labels_of
from ftmagic.api.views.rendering import Note
from ftmagic.messages import Finding, counted, size
from ftmagic.methods import method_of_run
from ftmagic.records.events import score_of
from ftmagic.records.files import bytes_under
from ftmagic.records.scores import Summary
from ftmagic.runs.history import History

_HEADINGS = ("Run", "Status", "Model", "Steps", "Loss", "Evaluation", "Score", "Size", "Started")
_MOST_SHOWN = 50


def runs_table(runs: Sequence[History]) -> Table:
    shown, more = runs[:_MOST_SHOWN], len(runs[_MOST_SHOWN:])
    rows = [_row(run, label) for run, label in zip(shown, labels_of(shown), strict=True)]
    return Table(_HEADINGS, rows, f"and {more:,} older" * bool(more))


def several_runs(runs: Sequence[History], taken: History, unreadable: Sequence[Finding]) -> Note:
    which = "one that is running" if taken.state.status == "running" else "the latest"
    sentence = f"Taking `{taken.folder.label}`, {which}. For another, write its name with its id."
    count = counted(len(runs) + len(unreadable), "run")
    return Note(Verdict("fixed", f"{count} fit", sentence), unreadable, tables=[runs_table(runs)])


def _main_score(summary: Summary) -> str:
    value = summary.scores["tuned"][summary.metric].value
    return f"{summary.metric} {value:{'.0%' if summary.metric in summary.shares else '.3g'}}"


def _row(run: History, label: str) -> list[str]:
    state, plan = run.state, (run.state.trained or run.state.facts).plan
    unit = " (reward)" * (method_of_run(state).score == "reward")
    return [
        label,
        state.status,
        state.model,
        f"{state.last_step:,} of {plan.updates:,}" if plan else "",
        f"{score_of(state.steps[-1], method_of_run(state).score):.3f}{unit}" if state.steps else "",
        held_out_score(state),
        _main_score(state.scored.summary) if state.scored else "",
        size(bytes_under(run.folder.path)),
        f"{run.manifest.created.astimezone():%Y-%m-%d %H:%M}",
    ]
