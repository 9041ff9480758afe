import io
import json
import math
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from ftmagic.api.views import front_end, live, widgets
from ftmagic.api.views.chart import build_chart, training_curve
from ftmagic.api.views.front_end import LineView, NotebookView
from ftmagic.api.views.progress import progress_view
from ftmagic.records.events import Began, Ended, Evaluated, Heartbeat, Saved, Stage, Step
from tests.support.recorded import GIB, healthy_facts, recipe
from tests.support.reports import both_forms, state_of

FINISHED = Ended(status="finished", adapter="adapter")


def step(number, loss, seconds=0.0):
    rest = {"epoch": 0, "learning_rate": 0, "grad_norm": 0, "memory_bytes": 6 * GIB}
    return Step(step=number, loss=loss, seconds=seconds, tokens=100 * number, **rest)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for module in (live, front_end, widgets):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(widgets, "_POLL_SECONDS", 0)
    return clock


@pytest.fixture
def sent(clock, monkeypatch):
    """The time and the size of each message to the front end, from a display or a widget."""
    messages = []

    def send(content, **options):
        messages.append((clock.now, len(json.dumps(content))))
        return SimpleNamespace(update=send)

    def notify_change(widget, change):  # ipywidgets 7 sends nothing without a kernel
        if change["name"] in widget.keys:
            send(widget.get_state(change["name"]))

    monkeypatch.setattr("IPython.display.display", send)
    monkeypatch.setattr("ipywidgets.Widget.notify_change", notify_change)
    return messages


def simulate(view, clock, updates, seconds):
    """Every stage changes at once, and then the view is shown the run ten times a second."""
    asked, rng = recipe(max_steps=updates), random.Random(0)
    state = state_of(healthy_facts(asked), asked)
    for name in ("reading", "starting", "inspecting", "tokenizing", "loading", "trial"):
        state.apply(Stage(name=name))
        view.show(state)
    state.apply(Began(step=0))
    looks = min(seconds * 10, updates)
    for number in range(1, updates + 1):
        state.apply(step(number, 1 / math.log(number + 1) + rng.random() / 5, clock.now))
        if number % 50 == 0:
            state.apply(Evaluated(step=number, loss=rng.random()))
        if number % (updates // looks) == 0:
            clock.sleep(seconds / looks)
            view.show(state)
    state.apply(FINISHED)
    view.close(state)


@pytest.mark.parametrize("in_background", [False, True])
def test_100_000_steps_send_small_messages_and_two_a_second(clock, sent, in_background):
    view = NotebookView(keeps_panel=True)
    if in_background:
        view = view.hand_over(state_of(healthy_facts()))
        sent.clear()  # those that made the widgets
    simulate(view, clock, 100_000, seconds=25)
    times, sizes = zip(*sent, strict=True)
    assert len(times) > 35
    assert max(sizes) < 200_000 / 4
    assert min(third - first for first, third in zip(times, times[2:], strict=False)) > 1


def test_a_days_lines_fit_in_a_cell_on_databricks(clock):
    log = io.StringIO()
    simulate(LineView(True, log, log), clock, 5000, seconds=24 * 3600)
    assert "loss" in log.getvalue().splitlines()[-40]
    assert len(log.getvalue()) < 50_000


def test_progress_says_everything_in_words_and_then_what_to_do_next():
    state = state_of(healthy_facts(), stage=Stage(name="training"), began_after=0)
    for number in range(1, 76):
        state.apply(step(number, 3 / number, 30 + 2 * number))
    for event in (
        Evaluated(step=70, loss=0.5),
        Heartbeat(at=100),
        Saved(step=60),
        Heartbeat(at=130),
    ):
        state.apply(event)
    for form in both_forms(progress_view(state, Path("kept"), "interrupt").bundle):
        for words in (
            "step 75 of 375 · about 10 min 0 s left",
            "loss 0.040 from 3.000",
            "evaluation loss 0.500",
            "50 tokens/s",
            "6.0 gib of 14.2 gib",
            "last save step 60 30 s ago",
            "█▄▂",
        ):
            assert words in form
    state.apply(FINISHED)
    for form in both_forms(progress_view(state, Path("kept")).bundle):
        assert "ftmagic export kept merged" in form


def test_any_losses_stay_inside_the_chart_and_a_spike_is_not_averaged_away():
    rng = random.Random(0)
    for _ in range(200):
        scale, count = 10 ** rng.uniform(-9, 9), rng.choice([1, 2, 9, 81, 700])
        odd = [0, scale, -scale, math.nan, math.inf]
        losses = [scale, *(rng.choice([*odd, rng.random() * scale]) for _ in range(count - 1))]
        losses[rng.randrange(count)] = spike = 50 * scale
        curve = training_curve([step(n, loss) for n, loss in enumerate(losses, 1)])
        chart = build_chart([curve], rng.choice([0, count, 10**6]))
        points = [*curve.line, *curve.spread]
        assert spike in (loss for _, loss in points)
        assert all(0 <= chart.left(x) <= 100 and 0 <= chart.top(y) <= 100 for x, y in points)
        assert 2 <= len(chart.up) <= 7


@pytest.mark.parametrize(
    ("takes_input", "environ", "is_watched"),
    [
        (True, {}, True),
        (False, {}, False),
        (False, {"FTMAGIC_HEADLESS": "0"}, True),
        (True, {"FTMAGIC_HEADLESS": "1"}, False),
        (True, {"KAGGLE_KERNEL_RUN_TYPE": "Batch"}, False),
        (False, {"DATABRICKS_RUNTIME_VERSION": "17.3"}, True),
        (True, {"DATABRICKS_RUNTIME_VERSION": "17.3", "DB_IS_JOB_CLUSTER": "TRUE"}, False),
    ],
)
def test_who_is_watching(monkeypatch, takes_input, environ, is_watched):
    kernel = SimpleNamespace(get_parent=lambda: {"content": {"allow_stdin": takes_input}})
    monkeypatch.setattr(front_end, "current_shell", lambda: SimpleNamespace(kernel=kernel))
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert isinstance(front_end.view_for_here(True), NotebookView) == is_watched


@pytest.mark.parametrize("page", ["the same", "reloaded"])
def test_after_a_reload_a_background_runs_ending_is_shown_under_the_next_cell(
    clock, shell, monkeypatch, page
):
    shown, header = [], {"session": "the same"}
    monkeypatch.setattr(
        shell, "kernel", SimpleNamespace(get_parent=lambda: {"header": header}), False
    )
    monkeypatch.setattr("IPython.display.display", lambda bundle, **_: shown.append(bundle))
    view = NotebookView(keeps_panel=True).hand_over(state_of(healthy_facts()))
    assert shown[-1]["text/plain"].startswith("SNAPSHOT  In the background, as of")
    simulate(view, clock, 10, seconds=1)
    header["session"], shown[:] = page, []
    for _ in range(2):
        shell.events.trigger("post_run_cell", None)
    assert ["FINISHED" in each["text/plain"] for each in shown] == [True] * (page == "reloaded")
