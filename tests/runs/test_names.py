"""A name means all of its runs."""

import threading
from pathlib import Path

import ftmagic
from ftmagic.api.views.panel import panel_view
from ftmagic.api.views.progress import progress_view
from ftmagic.api.views.runs import held_out_score
from ftmagic.records.events import Began, Ended, Evaluated, Step
from tests.support.kernels import wait_until
from tests.support.recorded import healthy_facts
from tests.support.reports import both_forms, state_of
from tests.support.runs import paused


def test_stop_and_runs_take_every_run_of_the_name(recipe, forked, shell, capsys):
    slow, fast = (
        paused(forked, recipe(learning_rate=rate, eval_data=4, max_steps=50), 2, f"go{rate}")
        for rate in (0.001, 0.002)
    )
    shell.push({"run": fast})
    Path("run").mkdir()  # as an export would be

    def release():
        wait_until(lambda: len(list(Path().glob("**/stop"))) == 2, 20)
        for rate in (0.001, 0.002):
            Path(f"go{rate}").touch()

    threading.Thread(target=release, daemon=True).start()
    shell.run_cell("%finetune stop run").raise_error()
    assert slow.status == fast.status == "stopped"

    for run in (fast, None):
        shell.push({"run": run})
        overlay = shell.run_cell("%finetune runs run").result
        assert overlay.verdict.word == "2 runs"
    assert "learning_rate: 0.001" in overlay.blocks[1].plots[0].chart.curves[1].label
    shell.push({"run": fast})
    assert shell.run_cell("%finetune runs $run").result.verdict.word == "1 run"
    listed = shell.run_cell("%finetune runs").result.table.rows
    assert [(row[0].split("\n")[1], row[5]) for row in listed] == [
        ("learning_rate: 0.002", ""),
        ("learning_rate: 0.001", ""),
    ]

    capsys.readouterr()
    assert ftmagic.open_run("run").path == fast.path
    said = capsys.readouterr().err
    assert all(words in said for words in (f"Taking `run/{fast.path.name}`", slow.path.name))
    assert ftmagic.open_run(f"run/{slow.path.name.upper()}").path == slow.path


def test_a_stopped_run_is_not_ready_and_has_no_score_from_before_training():
    state = state_of(healthy_facts())
    fields = {"loss": 1, "seconds": 1, "epoch": 0, "learning_rate": 0, "grad_norm": 1, "tokens": 1}
    for event in (Began(step=0), Evaluated(step=0, loss=4.9), Step(step=9, **fields)):
        state.apply(event)
    state.apply(Ended(status="stopped"))
    assert held_out_score(state) == ""
    assert all(form.startswith("stopped") for form in both_forms(panel_view(state).bundle))
    for form in both_forms(progress_view(state, Path()).bundle):
        assert "4.900 before training" in form
    state.apply(Evaluated(step=5, loss=2))
    assert held_out_score(state) == "2.000 at step 5"
