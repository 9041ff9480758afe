"""GRPO in a real worker, on a tiny model."""

import pytest
from trl import GRPOTrainer

import ftmagic
from tests.support.reports import complaints, errors, finding
from tests.support.tiny import OF_METHOD, colour_rows, share_of_vowels

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def rewarded(recipe):
    def make(trainer=(), **keys):
        usual = OF_METHOD["grpo"]
        return recipe(**usual | keys | {"trainer": usual["trainer"] | dict(trainer)})

    return make


def test_a_reward_from_the_notebook_rises(shell, tiny_model):
    shell.push({"m": tiny_model, "rows": colour_rows()})
    define = "LETTER = 'e'\ndef letters(completions): return [c.count(LETTER) for c in completions]"
    cell = (
        "%%finetune\nmethod: grpo\nmodel: $m\ndata: $rows\nrewards: [$letters]\nprecision: fp32\n"
        "max_steps: 20\nbatch_size: 16\nlearning_rate: 5e-3\neval_data: 0.25\n"
        "checkpointing: [1]\ntrainer: {max_completion_length: 5}"
    )
    for each in (define, cell):
        shell.run_cell(each).raise_error()
    run = shell.user_ns["run"]
    history = run.history
    assert history.reward.tail(4).mean() > history.reward.head(4).mean() + 1
    assert history.eval_reward.count() == 5
    assert run.report.to_dict()["observed"]["recomputed"] == [1]
    assert all(word in repr(run) for word in ("Evaluation reward", "Best", "Worst"))
    assert "training reward" in run._repr_html_()

    for each in (define, cell):
        shell.run_cell(each).raise_error()
    assert shell.user_ns["run"].path == run.path
    shell.run_cell("LETTER = 'o'")
    assert shell.run_cell(cell.replace("%%finetune", "%%finetune --plan")).success


def test_a_constant_reward_is_caught_before_training_and_would_teach_nothing(rewarded):
    def constant(completions):
        return [1.0] * len(completions)

    report = ftmagic.check(rewarded(rewards=[constant]))
    assert errors(report) == ["reward-constant"]
    assert "`constant` gave 1" in finding(report, "reward-constant").message
    run = ftmagic.train(rewarded(rewards=[constant], ignore=["reward-constant"], max_steps=2))
    assert run.history.grad_norm.tolist() == [0, 0]
    beside = ftmagic.check(rewarded(rewards=[share_of_vowels, constant]))
    assert (beside.ok, finding(beside, "reward-constant").level) == (True, "warning")


def test_completions_that_are_all_cut_off_and_masked_are_refused(rewarded):
    masked = {"max_completion_length": 1, "mask_truncated_completions": True}
    never_ends = {"generation_kwargs": {"min_new_tokens": 1}}
    report = ftmagic.check(rewarded(masked | never_ends, ignore=[]))
    assert report.to_dict()["sampled"]["cut_off_share"] == 1
    assert errors(report) == ["completions-cut-off"]


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_the_split_of_a_step_changes_nothing(rewarded, loss_type):
    fields = {"loss_type": loss_type, "beta": 0.1}
    whole, split = (
        ftmagic.train(rewarded(fields | more, max_steps=2, learning_rate=1e-3), fresh=True).history
        for more in ({}, {"per_device_train_batch_size": 3})
    )
    columns = ["loss", "grad_norm", "reward"]
    assert (whole[columns] - split[columns]).abs().max().max() < 1e-4
    assert whole.grad_norm.min() > 0


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reward_gets_the_rows_columns_and_trls_shapes(rewarded, is_chat):
    def asked(text):
        return [{"role": "user", "content": text}] if is_chat else text

    def checking(prompts, completions, number, **others):
        assert prompts == [asked(f"What is {n}?") for n in number]
        assert isinstance(completions[0][0]["content"] if is_chat else completions[0], str)
        return [len(set(ids)) + ids[0] for ids in others["completion_ids"]]

    rows = [{"question": asked(f"What is {n}?"), "number": n} for n in range(6)]
    assert complaints(ftmagic.check(rewarded(data=rows, rewards=[checking]))) == [
        "completions-cut-off"
    ]


def test_sampling_is_in_eval_mode_and_as_many_at_once_as_fit(rewarded, monkeypatch):
    seen = []

    def noting(self, prompts, *others, usual=GRPOTrainer._generate_single_turn):
        seen.append((len(prompts), self.model.training))
        return usual(self, prompts, *others)

    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", noting)
    report = ftmagic.check(
        rewarded(
            batch_size=32, memory_limit="3MiB", ignore=["peak-over-limit", "plan-does-not-fit"]
        )
    )
    at_once = report.to_dict()["plan"]["sampled_at_once"]
    assert max(seen) == (at_once, False)
    assert at_once < 32


def test_full_tuning_keeps_a_frozen_copy_as_its_reference(rewarded):
    run = ftmagic.train(rewarded({"beta": 0.1}, lora="none", max_steps=2))
    assert run.report.settings["reference"].planned == "a second model"
    assert run.report.to_dict()["memory"]["by_component"]["reference"] > 0
