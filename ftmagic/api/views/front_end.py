"""Who is looking: a person at a notebook, a job's log, or a terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ftmagic.api.views.lines import LineView
from ftmagic.api.views.live import NOTHING, LiveView
from ftmagic.api.views.note import Note
from ftmagic.api.views.panel import Verdict
from ftmagic.host.runtime import current_shell, detect_runtime, read_signals
from ftmagic.recipe.values import OFF_WORDS


def has_front_end() -> bool:
    # Not by the class's name, which is another on Databricks and on Colab.
    return getattr(current_shell(), "kernel", None) is not None


def is_watched() -> bool:
    """Whether a person is at the notebook, who could see a redraw or press a button."""
    if not has_front_end():
        return False
    if stated := os.environ.get("FTMAGIC_HEADLESS"):
        return stated.lower() in ("0", *OFF_WORDS)
    runtime = detect_runtime(read_signals())
    if runtime.name != "local":
        return not runtime.job
    # papermill and nbconvert give no sign but this: they will not answer `input()`.
    request = current_shell().kernel.get_parent().get("content", {})
    return bool(request.get("allow_stdin", True))


def view_for_here(variable: str | None, keeps_panel: bool) -> LiveView:
    if not has_front_end():
        return LineView(variable if current_shell() else None, keeps_panel, sys.stdout, sys.stderr)
    from ftmagic.api.views.outputs import JobView, NotebookView

    if is_watched():
        return NotebookView(variable, keeps_panel)
    return JobView(variable, keeps_panel, sys.stdout, sys.stdout)


def announce(note: Note) -> None:
    """Beside a result, and not in its place."""
    if has_front_end():
        from IPython.display import display

        display(note)
    else:
        print(note, file=sys.stderr, flush=True)


@contextmanager
def working(word: str, sentence: str) -> Iterator[None]:
    """For what takes a while in this process, and has no steps to count."""
    note = Note(Verdict("busy", word, sentence))
    if not is_watched():
        print(note, file=sys.stdout if has_front_end() else sys.stderr, flush=True)
        yield
        return
    from IPython.display import display

    handle = display(note, display_id=True)
    try:
        yield
    finally:
        handle.update(NOTHING, raw=True)
