"""GRPO in a real worker, on a tiny model."""

from contextlib import nullcontext

import pytest
import torch
from trl import GRPOTrainer

import ftmagic
from ftmagic.methods.grpo.trainer import MethodTrainer
from tests.support.reports import complaints, errors, finding
from tests.support.tiny import OF_METHOD, colour_rows, make_model, share_of_vowels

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


def decoded_by_trl(trainer, prompt_ids):
    """So that the fast path and stock TRL learn from the same completions."""
    return GRPOTrainer._generate_single_turn(trainer, prompt_ids, None, 1)[0]


def mostly_tied(completions):
    return [float(n == 1) for n in range(len(completions))]


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        ({"beta": 0.1, "temperature": 0.7}, {}),
        ({"loss_type": "grpo"}, {"rewards": [mostly_tied]}),
        ({"beta": 0.1, "per_device_train_batch_size": 3}, {"lora": "none"}),
    ],
)
def test_the_fast_path_learns_what_stock_trl_does(rewarded, monkeypatch, fields, keys):
    monkeypatch.setattr("ftmagic.methods.grpo.trainer.decode", decoded_by_trl)
    keys = keys | {"max_steps": 3, "learning_rate": 1e-3, "system": "Name the colour of it."}
    fast, stock = (
        ftmagic.train(rewarded(fields, **keys, fast_path=path), fresh=True)
        for path in ("auto", "off")
    )
    assert "shared_prefix" in fast.report.to_dict()["observed"]["techniques"]
    columns = ["loss", "grad_norm", "reward"]
    assert (fast.history[columns] - stock.history[columns]).abs().max().max() < 1e-4
    assert stock.history.grad_norm.min() > 0


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_dequantized_weights_give_the_same_completions(rewarded, tmp_path, monkeypatch, kind):
    def with_biases(model):
        for name, weight in model.named_parameters():
            weight.add_(torch.randn_like(weight) * name.endswith("bias") / 10)

    model = make_model(tmp_path / kind, kind, change=with_biases)
    asked = rewarded(model=model, max_steps=3, learning_rate=5e-3)
    run = ftmagic.train(asked)
    assert run.report.to_dict()["plan"]["dequantizes_to_sample"]
    monkeypatch.setattr(
        "ftmagic.methods.grpo.sampling.readied_for_decoding", lambda *_: nullcontext()
    )
    assert ftmagic.train(asked, fresh=True).history.reward.equals(run.history.reward)


def test_a_prompt_is_read_once_by_sampling_the_reference_and_the_step(rewarded, monkeypatch):
    passes = []

    def noting(self, ids, usual=torch.nn.Embedding.forward):
        passes.append((*ids.shape, torch.is_grad_enabled()))
        return usual(self, ids)

    rows, fields = [{"prompt": "sky " * 40}, {"prompt": "grass " * 40}], {"beta": 0.1}
    monkeypatch.setattr(torch.nn.Embedding, "forward", noting)
    monkeypatch.setattr(MethodTrainer, "before_training", lambda *_: passes.clear())
    run = ftmagic.train(rewarded(fields, data=rows, max_steps=1, batch_size=8))
    prompts = run.report.to_dict()["data"]["tokens"]
    long = [(rows * tokens, has_graph) for rows, tokens, has_graph in passes if tokens > 20]
    assert [has_graph for _, has_graph in long] == [False, False, True]
    assert all(tokens < 1.2 * prompts + 8 * 6 for tokens, _ in long)


@pytest.mark.parametrize("field", [{"top_entropy_quantile": 0.5}, {"entropy_coef": 0.01}])
def test_a_loss_that_needs_the_entropy_takes_trls_head(rewarded, field):
    assert ftmagic.plan(rewarded(field)).to_dict()["plan"]["techniques"] == ["fused_lora"]


def test_sampling_is_in_eval_mode_and_as_many_at_once_as_fit(rewarded, monkeypatch):
    seen = []

    def noting(self, prompts, *others, usual=GRPOTrainer._generate_single_turn):
        seen.append((len(prompts), self.model.training))
        return usual(self, prompts, *others)

    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", noting)
    report = ftmagic.check(
        rewarded(
            {"top_k": 50},
            batch_size=32,
            memory_limit="3MiB",
            ignore=["peak-over-limit", "plan-does-not-fit"],
        )
    )
    at_once = report.to_dict()["plan"]["sampled_at_once"]
    assert max(seen) == (at_once, False)
    assert at_once < 32


def test_full_tuning_keeps_a_frozen_copy_as_its_reference(rewarded):
    run = ftmagic.train(rewarded({"beta": 0.1}, lora="none", max_steps=2))
    assert run.report.settings["reference"].planned == "a second model"
    assert run.report.to_dict()["memory"]["by_component"]["reference"] > 0


@pytest.mark.parametrize("fast_path", ["auto", "off"])
def test_nothing_is_sampled_from_logits_that_are_not_finite(recipe, tmp_path, fast_path):
    model = make_model(tmp_path / "broken", change=lambda it: it.model.norm.weight.fill_(torch.nan))
    report = ftmagic.check(recipe(**OF_METHOD["grpo"], model=model, fast_path=fast_path))
    assert errors(report) == ["logits-not-finite"]
