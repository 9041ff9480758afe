"""`%finetune runs`."""

import os
from collections.abc import Sequence
from pathlib import Path

from ftmagic.records.events import score_of
from ftmagic.records.wording import code, counted
from ftmagic.runs.index import find_runs, known_outputs, runs_under
from ftmagic.runs.watch import Watch
from ftmagic.views.note import Note
from ftmagic.views.overlay import Overlay, build_overlay
from ftmagic.views.panel import Verdict
from ftmagic.views.table import Table

_HEADINGS = ("Run", "Status", "Model", "Updates", "Loss", "Held-out", "Started")
_MOST_SHOWN = 50


def show_runs(asked: Sequence[str | os.PathLike[str]]) -> tuple[Note | Overlay, list[Watch]]:
    """A list of the runs in an `output`, or in all that are known; or those named, overlaid."""
    outputs = [Path(each).expanduser().absolute() for each in asked] or known_outputs()
    if asked and not all(map(_is_an_output, outputs)):
        named = {watch.folder: watch for each in asked for watch in find_runs(each)}
        return build_overlay(list(named.values())), []
    watches = runs_under(outputs)
    return _listed(watches, outputs), watches


def _is_an_output(path: Path) -> bool:
    is_folder = os.path.isdir(path)  # noqa: PTH112  # of any length
    return is_folder and not any(path.glob("run.json")) and not any(path.glob("*/run.json"))


def _listed(watches: list[Watch], outputs: list[Path]) -> Note:
    if not watches:
        sentence = f"None is in {code(outputs, 'or')}. Give another `output` as an argument."
        return Note(Verdict("quiet", "No runs", sentence))
    more = len(watches[_MOST_SHOWN:])
    table = Table(
        _HEADINGS, [_row(w) for w in watches[:_MOST_SHOWN]], f"and {more:,} older" * bool(more)
    )
    places = dict.fromkeys(each.folder.path.parent.parent for each in watches)
    rows = [("" if index else "In", f"`{place}`") for index, place in enumerate(places)]
    return Note(
        Verdict("quiet", counted(len(watches), "run"), "The latest first."), (), rows, table
    )


def _row(watch: Watch) -> list[str]:
    state, plan = watch.state, (watch.state.trained or watch.state.facts).plan
    unit = " (reward)" * (state.score == "reward")
    done = state.steps[-1].step if state.steps else 0
    return [
        watch.folder.label,
        state.status,
        state.model,
        f"{done:,} of {plan.updates:,}" if plan else "",
        *(
            f"{score_of(series[-1], state.score):.3f}{unit}" if series else ""
            for series in (state.steps, state.held_out)
        ),
        f"{watch.manifest.created.astimezone():%Y-%m-%d %H:%M}",
    ]
