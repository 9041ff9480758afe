"""`%finetune runs`, `stop` and `delete`: what concerns every run of a name."""

import os
from collections.abc import Sequence
from pathlib import Path

from ftmagic.api.run import Run, run_of
from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.front_end import announce
from ftmagic.api.views.rendering import Note, View
from ftmagic.api.views.runs import build_overlay, runs_table
from ftmagic.messages import Finding, FtmagicError, code, counted
from ftmagic.runs.index import find_runs, known_outputs, runs_under
from ftmagic.runs.watch import Watch, ask_to_stop

Asked = str | os.PathLike[str]


def show_runs(asked: Sequence[Asked]) -> tuple[Note | View, list[Watch]]:
    """A list of the runs in an `output`, or in all that are known; or those named, overlaid."""
    unreadable: list[Finding] = []
    if not all(map(_is_an_output, asked)):
        named = {watch.folder: watch for each in asked for watch in find_runs(each, unreadable)}
        if unreadable:
            announce(Note(Verdict("warning", "Left out", "Not every run can be read."), unreadable))
        return build_overlay(list(named.values())), []
    outputs = [Path(each).expanduser().absolute() for each in asked] or known_outputs()
    watches = runs_under(outputs, "*/*", unreadable)
    if not watches and not unreadable:
        sentence = f"None is in {code(outputs, 'or')}. Give another `output` as an argument."
        return Note(Verdict("quiet", "No runs", sentence)), []
    places = dict.fromkeys(each.folder.path.parent.parent for each in watches)
    rows = [("" if index else "In", f"`{place}`") for index, place in enumerate(places)]
    verdict = Verdict("quiet", counted(len(watches), "run"), "The latest first.")
    return Note(verdict, unreadable, rows, [runs_table(watches)]), watches


def stop_runs(asked: Sequence[Asked]) -> Run:
    """All of the runs are asked before any is waited for."""
    named = {watch.folder: watch for each in asked for watch in find_runs(each, [])}
    watches = list(named.values())
    running = [each for each in watches if each.state.status == "running"]
    for watch in running:
        ask_to_stop(watch)
    stopped = [run_of(watch).stop() for watch in running]
    if len(watches) > 1:
        sentence = f"{len(running) or 'None'} of these {len(watches)} runs had been running."
        verdict = (
            Verdict("warning", "Stopped", sentence)
            if running
            else Verdict("quiet", "Nothing to stop", sentence)
        )
        announce(Note(verdict, tables=[runs_table(watches)]))
    return stopped[0] if stopped else run_of(watches[0])


def delete_run(asked: Sequence[Asked]) -> None:
    """Unlike the other commands, it never takes the latest of several."""
    named = {watch.folder: watch for each in asked for watch in find_runs(each, [])}
    first, *others = named.values()
    if others:
        verdict = Verdict("quiet", counted(len(named), "run"), "All have that name.")
        announce(Note(verdict, tables=[runs_table([first, *others])]))
        fix = f"Name one with its id, as in `delete {first.folder.label}`."
        raise FtmagicError("Several runs have that name, so none was deleted.", fix)
    run_of(first).delete()


def _is_an_output(asked: Asked) -> bool:
    """A run's name comes before a folder that only happens to have it, such as an export."""
    path = Path(asked).expanduser().absolute()
    if not os.path.isdir(path):  # noqa: PTH112  # of any length
        return False
    places = (path, *(output / asked for output in known_outputs()))
    return not any(any(place.glob(each)) for place in places for each in ("run.json", "*/run.json"))
