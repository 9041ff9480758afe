"""Who is looking: a person at a notebook, a job's log, or a terminal."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.lines import LineView
from ftmagic.api.views.live import NOTHING, LiveView
from ftmagic.api.views.rendering import Note
from ftmagic.host.runtime import current_shell, detect_runtime, read_signals
from ftmagic.messages import roughly
from ftmagic.recipe.values import OFF_WORDS

_REDRAW_SECONDS, _LINE_SECONDS = 0.5, 30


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


def view_for_here(keeps_panel: bool) -> LiveView:
    if not has_front_end():
        return LineView(keeps_panel, sys.stdout, sys.stderr)
    from ftmagic.api.views.outputs import JobView, NotebookView

    if is_watched():
        return NotebookView(keeps_panel)
    return JobView(keeps_panel, sys.stdout, sys.stdout)


def announce(note: Note) -> None:
    """Beside a result, and not in its place."""
    if has_front_end():
        from IPython.display import display

        display(note)
    else:
        print(note, file=sys.stderr, flush=True)


@contextmanager
def working(word: str, sentence: str) -> Iterator[Callable[[int, int, str], None]]:
    """For what takes a while in this process. It may tell how many of how many things are done."""
    note, handle, told_at = Note(Verdict("busy", word, sentence)), None, time.monotonic()
    stream, first = sys.stdout if has_front_end() else sys.stderr, None

    def count(done: int, total: int, things: str) -> None:
        nonlocal told_at, first
        now = time.monotonic()
        since, before = first = first or (now, done)
        if (
            now - told_at < (_REDRAW_SECONDS if handle else _LINE_SECONDS)
            or not before < done < total
        ):
            return
        left, told_at = roughly((total - done) * (now - since) / (done - before)), now
        told = Note(
            Verdict("busy", word, f"{done:,} of {total:,} {things}, {left} left.", done / total)
        )
        handle.update(told) if handle else print(told, file=stream, flush=True)

    if is_watched():
        from IPython.display import display

        handle = display(note, display_id=True)
    else:
        print(note, file=stream, flush=True)
    try:
        yield count
    finally:
        if handle:
            handle.update(NOTHING, raw=True)
