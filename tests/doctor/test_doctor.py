"""`ftmagic.check(trainer)` on real trainers: healthy ones, and flags that lie."""

import random

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import PeftModel, prepare_model_for_kbit_training
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    get_linear_schedule_with_warmup,
)
from trl import DPOConfig, DPOTrainer, SFTConfig

import ftmagic
from tests.support import own
from tests.support.own import base_model, losses, plain_trainer, sft_trainer, weights, with_lora
from tests.support.reports import complaints, errors, finding
from tests.support.tiny import colour_rows, make_model


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "mistral", "phi3", "gpt2"])
def test_healthy_trainers_draw_no_warning(tmp_path, kind):
    folder = make_model(tmp_path / kind, kind, vocab_size=400)  # Qwen's tokenizer adds a pad token
    for trainer, recomputed in (
        (sft_trainer(folder, with_lora(base_model(folder, four_bit=True))), 4),
        (plain_trainer(folder), 0),
    ):
        report = ftmagic.check(trainer)
        assert complaints(report) == [], report
        assert report.to_dict()["observed"]["layers_recomputed"] == recomputed
        assert all(s.observed in (None, s.planned) for s in report.settings.values()), report
        assert [each.id for each in report.findings if each.level == "not_checked"] == []


def with_own_optimizer(folder):
    model = with_lora(base_model(folder))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 3)
    return plain_trainer(folder, model, {"optimizers": (optimizer, schedule)})


def with_own_streams(folder):
    class Augmented(torch.utils.data.Dataset):
        def __init__(self):
            self.chance = random.Random(0)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"input_ids": [self.chance.randrange(5, 99) for _ in range(4)]}

    def mixing(rows):
        first, _ = random.sample(rows, 2)
        ids = torch.tensor(
            [[*row["input_ids"], int(noise.integers(5, 99))] for row in (first, *rows)]
        )
        return {"input_ids": ids, "labels": ids}

    noise = np.random.default_rng(0)
    return plain_trainer(folder, parts={"train_dataset": Augmented(), "data_collator": mixing})


def subclassed(folder):
    class Theirs(Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = get_linear_schedule_with_warmup(
                self.optimizer, 2, num_training_steps
            )

        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs) * min(1, self.state.global_step)
            return loss + self.average.mul_(0.9).add_(loss.detach()).clone()

    trainer = plain_trainer(folder)
    trainer.__class__, trainer.average = Theirs, torch.tensor(0.0)
    return trainer


def streamed(folder):
    rows = Dataset.from_list(own.conversations()).to_iterable_dataset().shuffle(seed=1)
    return sft_trainer(folder, rows=rows)


@pytest.mark.parametrize(
    "build",
    [
        lambda folder: sft_trainer(folder, gradient_accumulation_steps=2, neftune_noise_alpha=5),
        lambda folder: sft_trainer(folder, packing=True, max_length=48, optim="adamw_8bit"),
        lambda folder: plain_trainer(folder, base_model(folder), bf16=True, warmup_steps=2),
        with_own_optimizer,
        streamed,
        with_own_streams,
        subclassed,
    ],
    ids=[
        "sft",
        "packed",
        "full fine-tuning in bf16",
        "own optimizer",
        "streamed",
        "own streams",
        "subclassed",
    ],
)
def test_a_trainer_then_trains_as_if_unchecked(tiny_model, build):
    def outcome(trainer):
        trainer.train()
        log = [{k: v for k, v in e.items() if "loss" in e} for e in trainer.state.log_history]
        return log, weights(trainer).tolist()

    unchecked = outcome(build(tiny_model))
    trainer = build(tiny_model)
    observed = ftmagic.check(trainer).to_dict()["observed"]
    assert (observed["steps"], observed["without_gradient"]["count"]) == (2, 0)
    assert outcome(trainer) == unchecked


def test_it_leaves_flags_callbacks_and_files_alone(tiny_model, tmp_path):
    class Recorder(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            calls.append("began")

    calls = []
    trainer = sft_trainer(tiny_model, save_strategy="steps", save_steps=1, bf16=True)
    trainer.add_callback(Recorder)
    forward = trainer.model.forward
    ftmagic.check(trainer)
    assert not trainer.model.is_gradient_checkpointing
    assert trainer.model.forward == forward
    assert (calls, list((tmp_path / "out").iterdir())) == ([], [])


def test_checkpointing_set_after_construction_reads_on_and_is_off(tiny_model):
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    trainer = sft_trainer(tiny_model, gradient_checkpointing=False, **options)
    trainer.args.gradient_checkpointing = True
    report = ftmagic.check(trainer)
    setting = report.settings["checkpointing"]
    if not own.HAS_RENAMED_CHECKPOINTING:  # before the renaming, a late flag was heeded
        assert (setting.asked, setting.observed, complaints(report)) == ("on", "on", [])
        return
    assert (setting.asked, setting.observed) == ("on", "off")
    assert complaints(report) == ["gc-silently-off"]
    exec(finding(report, "gc-silently-off").fix.split("`")[1])
    assert ftmagic.check(trainer).settings["checkpointing"].observed == "on"


def test_checkpointing_left_on_by_kbit_preparation_reads_off_and_is_on(tiny_model):
    base = base_model(tiny_model, four_bit=True)
    model = with_lora(prepare_model_for_kbit_training(base, True, {"use_reentrant": True}))
    trainer = sft_trainer(tiny_model, model, gradient_checkpointing=False)
    report = ftmagic.check(trainer)
    setting = report.settings["checkpointing"]
    assert (setting.asked, setting.observed) == ("off", "on")
    assert complaints(report) == ["gc-silently-on"]
    assert report.to_dict()["observed"]["reentrant"]
    exec(finding(report, "gc-silently-on").fix.split("`")[1])
    assert complaints(ftmagic.check(trainer)) == []


def test_a_reloaded_adapter_is_frozen(tiny_model):
    with_lora(base_model(tiny_model)).save_pretrained("adapter")

    def reloaded(**options):
        model = PeftModel.from_pretrained(base_model(tiny_model), "adapter", **options)
        return sft_trainer(tiny_model, model)

    report = ftmagic.check(trainer := reloaded())
    assert errors(report) == ["adapter-frozen"]
    assert report.to_dict()["observed"]["trainable_parameters"] == 0
    trainer.train()  # to its end, without a word
    assert not any(p.any() for n, p in trainer.model.named_parameters() if "lora_B" in n)
    assert complaints(ftmagic.check(reloaded(is_trainable=True))) == []


def wrapped_twice(folder):
    twice = with_lora(with_lora(base_model(folder)), target_modules=["q_proj"])
    return plain_trainer(folder, twice)


def stale(folder):
    trainer = sft_trainer(folder)
    SFTConfig("other", use_cpu=True, bf16=False)
    return trainer


def optimizer_built_too_early(folder):
    base = base_model(folder)
    optimizer = torch.optim.AdamW(base.parameters(), lr=1e-3)
    return plain_trainer(folder, with_lora(base), {"optimizers": (optimizer, None)})


def resized(folder):
    base = base_model(folder)
    base.resize_token_embeddings(base.config.vocab_size + 1, mean_resizing=False)
    return sft_trainer(folder, with_lora(base))


def text_rate(folder):
    trainer = sft_trainer(folder)
    trainer.args.learning_rate = "2e-4"
    return trainer


def interrupted(folder):
    class Interrupt(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    trainer = sft_trainer(folder, parts={"callbacks": [Interrupt]})
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    return trainer


def failing_loss(folder):
    return plain_trainer(folder, parts={"compute_loss_func": lambda *args, **kwargs: 1 / 0})


def adapters_in_bf16(folder):
    model = with_lora(base_model(folder, True, torch.bfloat16, dtype=torch.bfloat16))
    return sft_trainer(folder, model, bf16=True, learning_rate=5e-5)


def widened(folder):
    base = base_model(folder, True, torch.bfloat16, dtype=torch.bfloat16)
    return sft_trainer(folder, with_lora(prepare_model_for_kbit_training(base)), bf16=True)


@pytest.mark.parametrize(
    ("id", "build"),
    [
        ("adapter-keys-missing", wrapped_twice),
        ("accelerator-state-reset", stale),
        ("gc-no-grads", own.with_a_cut_graph),
        ("weights-do-not-move", optimizer_built_too_early),
        ("vocab-resize-mismatch", resized),
        ("yaml-number-as-string", text_rate),
        ("restart-on-trained-weights", interrupted),
        ("trial-failed", failing_loss),
        ("updates-rounded-away", adapters_in_bf16),
        ("kbit-upcast", widened),
        ("precision-differs", lambda folder: plain_trainer(folder, fp16=True)),
        ("lora-learning-rate-too-low", lambda folder: sft_trainer(folder, learning_rate=2e-5)),
        (
            "checkpointing-impossible",
            lambda folder: sft_trainer(
                folder, gradient_checkpointing_kwargs={"offload": True, "use_reentrant": False}
            ),
        ),
        (
            "lora-targets-unmatched",
            lambda folder: sft_trainer(
                folder, with_lora(base_model(folder), target_modules=["qkv_proj", "o_proj"])
            ),
        ),
    ],
)
def test_a_real_fault_is_seen(tiny_model, id, build):
    report = ftmagic.check(build(tiny_model))
    assert [each for each in complaints(report) if each != "bf16-on-old-gpu"] == [id], report


def test_a_classifier_and_a_bare_module_are_checked_too(tiny_model):
    class Bare(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.out = torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1)

        def forward(self, x, labels):
            return {"loss": (self.out(self.norm(x)).flatten() - labels).square().mean()}

    config = AutoConfig.for_model(
        "bert", vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    bare = Bare()
    for model, rows in (
        (bare, [{"x": [i, 1.0, -i * i], "labels": float(i)} for i in range(8)]),
        (
            AutoModelForSequenceClassification.from_config(config),
            [{"input_ids": [i, 2, 3], "labels": i % 2} for i in range(8)],
        ),
    ):
        arguments = TrainingArguments("out", use_cpu=True, report_to="none")
        report = ftmagic.check(Trainer(model, arguments, train_dataset=rows))
        assert (complaints(report), report.to_dict()["observed"]["steps"]) == ([], 2), report
        assert finding(report, "pad-is-eos").level == "not_checked"
    assert not bare.norm.running_mean.any()


def test_t5s_layers_are_seen_to_recompute():
    shape = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 2, "num_heads": 2}
    config = AutoConfig.for_model("t5", vocab_size=50, decoder_start_token_id=0, **shape)
    arguments = TrainingArguments(
        "out", use_cpu=True, report_to="none", gradient_checkpointing=True
    )
    rows = [{"input_ids": [i, 2, 3], "labels": [4, i]} for i in range(8)]
    report = ftmagic.check(
        Trainer(AutoModelForSeq2SeqLM.from_config(config), arguments, None, rows)
    )
    assert (complaints(report), report.settings["checkpointing"].observed) == ([], "on")


def test_a_preference_trainer_is_tried_and_trains_as_if_unchecked(tiny_model):
    def build():
        rows = [
            {"prompt": row["prompt"], "chosen": f" {row['completion']}", "rejected": " grey"}
            for row in colour_rows()
        ]
        config = DPOConfig(
            "out", use_cpu=True, bf16=False, max_steps=2, logging_steps=1, report_to="none"
        )
        return DPOTrainer(
            with_lora(base_model(tiny_model)),
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(tiny_model),
        )

    (unchecked := build()).train()
    report = ftmagic.check(trainer := build())
    assert (complaints(report), report.to_dict()["observed"]["reentrant"]) == ([], False)
    trainer.train()
    assert losses(trainer) == losses(unchecked)


def test_a_stream_that_cannot_restart_is_not_used_up(tiny_model):
    class Once(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = ({"input_ids": [i, 5], "labels": [i, 5]} for i in range(20))

        def __iter__(self):
            return self.rows

    trainer = plain_trainer(tiny_model, parts={"train_dataset": Once()})
    report = ftmagic.check(trainer)
    assert repr(report).startswith("PARTLY CHECKED")
    assert finding(report, "gc-no-grads").level == "not_checked"
    assert len(list(trainer.train_dataset)) == 20


def test_what_is_no_trainer_is_refused(tiny_model):
    with pytest.raises(ftmagic.FtmagicError, match="this is a LlamaForCausalLM"):
        ftmagic.check(base_model(tiny_model))
