"""A sweep's candidates, in one chart and one table."""

from ftmagic.api.views.blocks import Table
from ftmagic.api.views.chart import Chart, Curve, build_chart
from ftmagic.messages import counted, duration
from ftmagic.methods import method_of_run
from ftmagic.recipe.writing import write_value
from ftmagic.records.events import Candidate, Evaluated, RunState, score_of

STYLES = 6
"""As many as there are dashes to tell curves apart by."""


def candidate_label(candidate: Candidate) -> str:
    return ", ".join(f"{key}: {write_value(each, key)}" for key, each in candidate.keys.items())


def sweep_chart(state: RunState) -> Chart | None:
    return build_chart(
        [
            Curve(candidate_label(each), index % STYLES, each.curve, dots=each.curve[-1:])
            for index, each in enumerate(state.candidates.values())
        ]
    )


def sweep_table(state: RunState) -> Table | None:
    if not (candidates := list(state.candidates.values())):
        return None
    metric, rounds = method_of_run(state).judged_by, max(len(each.rounds) for each in candidates)

    def end(point: Evaluated) -> str:
        guessing = ", guessing" * (point.plateau is not None)
        return f"{score_of(point, metric):.3f} after {counted(point.step, 'step')}{guessing}"

    def row(each: Candidate) -> list[str]:
        ends = list(map(end, each.rounds))
        status = "waiting" if each.status == "training" and state.ended else each.status
        values = [write_value(value, key) for key, value in each.keys.items()]
        return [*values, *ends, *[""] * (rounds - len(ends)), duration(each.seconds), status]

    headings = [*candidates[0].keys, *(f"Round {n + 1}" for n in range(rounds)), "Time", "Outcome"]
    title = f"The sweep: the evaluation {metric} of short runs"
    return Table(headings, list(map(row, candidates)), title=title)
