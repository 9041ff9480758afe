"""Which weights a run ends with, when it stops early, and the user's callbacks and trackers."""

import random
import time
from pathlib import Path

import pytest
from transformers import TrainerCallback

import ftmagic
from tests.support import forks
from tests.support.kernels import wait_until
from tests.support.reports import finding
from tests.support.runs import failing, outcome, paused, state_of, watch_of, whole_steps
from tests.support.tiny import COLOURS, things


def noisy(rows):
    rng = random.Random(0)
    wrong = ({"completion": rng.choice([*COLOURS.values()])} for _ in rows)
    return [
        row | other if rng.random() < 0.5 else row for row, other in zip(rows, wrong, strict=True)
    ]


# It learns the rule early, and the noise by heart later.
OVERFITS = {"data": noisy(things(24, 0)), "eval_data": things(40, 1), "learning_rate": 5e-3}
OVERFITS |= {"max_steps": 60, "save_every": 4, "trainer": {"eval_steps": 6}}


@pytest.mark.slow
def test_an_overfitted_run_ends_with_its_best_weights_also_after_a_kill(recipe, forked):
    run = ftmagic.train(recipe(**OVERFITS), "unbroken")
    accuracy, kept = run.history.set_index("step").eval_accuracy, state_of(run).kept_step
    assert accuracy[kept] == accuracy.max() > accuracy[60]
    assert f"step {kept}, the best by the evaluation accuracy" in repr(run)
    chose = [OVERFITS["eval_data"][n - 24] for n in state_of(run).facts.data.validation_numbers]
    again = run.evaluate(chose)
    assert again.scores.tuned.accuracy == accuracy.max()
    assert "20 of these rows chose" in repr(again)

    forked.faults = [(forks.kill_at, "backward", 59)]
    assert min(whole_steps(failing(recipe(**OVERFITS)))) > kept
    resumed = ftmagic.train(recipe(**OVERFITS))
    assert outcome(resumed) == outcome(run)
    assert resumed.scores.to_dict() == run.scores.to_dict()


@pytest.mark.slow
def test_patience_counts_across_a_stop_at_a_step_that_is_evaluated(recipe, forked):
    asked = recipe(**OVERFITS, patience=2)
    run = ftmagic.train(asked, "unbroken")
    kept = state_of(run).kept_step
    assert len(run.history) == kept + 2 * 6 < 60
    assert "stopped early" in repr(run)

    stopped = paused(forked, asked, kept)
    watch_of(stopped).attempt.request_stop()
    Path("go").touch()
    assert (stopped.stop().status, max(whole_steps(stopped))) == ("stopped", kept)
    assert outcome(ftmagic.train(asked)) == outcome(run)


@pytest.mark.usefixtures("in_process")
def test_keep_last_and_a_callback_that_stops_the_run(recipe):
    class Stopper(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 5

        def on_evaluate(self, args, state, control, metrics, **_):
            with Path("heard").open("a") as file:
                print(state.global_step, "eval_accuracy" in metrics, file=file)

    run = ftmagic.train(recipe(**OVERFITS, keep="last", callbacks=[Stopper]))
    assert (len(run.history), state_of(run).adapter_step, run.scores.to_dict()["rows"]) == (
        5,
        5,
        40,
    )
    assert Path("heard").read_text() == "0 False\n5 True\n"


@pytest.mark.usefixtures("in_process")
@pytest.mark.full_stack
def test_trackers(recipe):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = ftmagic.train(recipe(**OVERFITS | {"max_steps": 2}, tracking=["tensorboard"]))
    tags = EventAccumulator(str(run.path / "tensorboard")).Reload().Tags()["scalars"]
    assert {"train/loss", "eval/accuracy"} <= set(tags)
    assert (
        "pip install wandb"
        in finding(ftmagic.plan(recipe(tracking="wandb")), "tracker-missing").message
    )


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("metrics: [acuracy]", "Did you mean `accuracy`"),
        ("callbacks: [$print]", "must be a `TrainerCallback`"),
        ("patience: 2\neval_data: none", "goes by the evaluation set"),
        ("keep: best\ndevices: 2\nstrategy: fsdp\nlora: none", "shards it"),
        ("sweep: {system: [a, b]}", "cannot vary `system`"),
        ("sweep: {learning_rate: 1e-3}", "a list of values"),
        ("sweep: {lora.rank: [4, 8]}", "In `sweep`: `rank` is not a key of `lora`"),
        ("sweep: {learning_rate: [1e-3, -1]}", "In `sweep`: `learning_rate` must be"),
        ("sweep: {lora.r: [1, 2, 3, 4, 5], epochs: [1, 2, 3, 4, 5]}", "25 candidates"),
        ("sweep: auto\ndevices: 2", "one device"),
    ],
)
def test_mistakes(lines, words):
    with pytest.raises(ftmagic.RecipeError, match=r"line 3") as caught:
        ftmagic.Recipe.from_yaml(
            f"model: m\ndata: $rows\n{lines}", {"rows": things(2, 0), "print": print}
        )
    assert words in str(caught.value)


def test_a_metric_that_hangs_does_not_hold_up_a_stop(recipe, forked):
    def judge(completions):
        if len(completions) > 2:  # past its trial
            Path("asked").touch()
            time.sleep(600)
        return [1] * len(completions)

    keys = {"data": things(40, 0), "eval_data": 12, "max_steps": 20, "metrics": [judge]}
    run = ftmagic.train(recipe(**keys, trainer={"eval_steps": 2}), background=True)
    wait_until(Path("asked").exists)
    assert (run.stop().status, state_of(run).adapter_step) == ("stopped", 3)
