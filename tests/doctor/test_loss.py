"""What the user's own trainer really trains: its labels, its padding and its loss's scale."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer, Trainer, default_data_collator
from trl import SFTTrainer

import ftmagic
from ftmagic.models.libraries import smooths_labels_by_update
from tests.support import own
from tests.support.reports import complaints, errors, finding
from tests.support.tiny import colour_rows, make_model

WIDTH = 32


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    return make_model(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def texts(folder):
    """Token ids. They end on the stop token, which is 0; 1 is another special token."""
    written = [f"{row['prompt']} {row['completion']}<|im_end|>" for row in colour_rows()]
    return AutoTokenizer.from_pretrained(folder)(written)["input_ids"]


def trainer_of(folder, compute_loss=None, arguments=(), **parts):
    trainer = own.plain_trainer(folder, parts=parts, **dict(arguments))
    if compute_loss:

        class Theirs(Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return compute_loss(model, inputs, num_items_in_batch)

        trainer.__class__ = Theirs
    return trainer


def token_losses(model, inputs, shift=1, **options):
    labels = inputs.pop("labels")
    logits = model(**inputs).logits[:, : labels.shape[1] - shift]
    return cross_entropy(logits.mT, labels[:, shift:], reduction="none", **options)


def summed(shift=1, **options):
    return lambda model, inputs, items: token_losses(model, inputs, shift, **options).sum() / items


def trained_tokens(report):
    return report.to_dict()["data"]["trained_tokens"]


def shifted(texts, by=1):
    return [{"input_ids": ids[:-by], "labels": ids[by:]} for ids in texts]


@pytest.mark.parametrize(
    ("rows", "loss", "said"),
    [
        (shifted, None, "2 places ahead"),
        (lambda texts: shifted(texts, 2), summed(shift=0), "2 places ahead"),
        (lambda t: [{"input_ids": i, "labels": i} for i in t], summed(shift=0), "repeat its own"),
        (lambda t: [{"input_ids": i[1:], "labels": i[:-1]} for i in t], None, "repeat its own"),
        (lambda t: [{"input_ids": i, "labels": [9] * len(i)} for i in t], None, "not the tokens"),
    ],
    ids=["twice", "too far", "never", "backwards", "other text"],
)
def test_labels_that_are_not_the_next_tokens(folder, texts, rows, loss, said):
    report = ftmagic.check(trainer_of(folder, loss, train_dataset=rows(texts)))
    assert errors(report) == ["labels-misaligned"]
    assert said in finding(report, "labels-misaligned").message


def test_labels_shifted_for_a_loss_that_does_not_shift_are_right_and_all_counted(folder, texts):
    report = ftmagic.check(trainer_of(folder, summed(shift=0), train_dataset=shifted(texts)))
    assert (complaints(report), finding(report, "labels-misaligned").level) == ([], "ok")
    assert trained_tokens(report) == sum(len(ids) - 1 for ids in texts)


def test_a_loss_that_cannot_be_read_is_not_passed(folder, texts):
    def of_the_logits(model, inputs, items):
        return model(**inputs).logits.square().mean()

    report = ftmagic.check(trainer_of(folder, of_the_logits, train_dataset=shifted(texts)))
    assert finding(report, "labels-misaligned").level == "not_checked"


def padded(texts, pad, side="right", has_mask=True, width=WIDTH):
    """With the labels copied from the ids."""

    def row(ids):
        order = 1 if side == "right" else -1
        tokens, mask = (
            (real[::order] + [filler] * (width - len(ids)))[::order]
            for real, filler in ((ids, pad), ([1] * len(ids), 0))
        )
        return {"input_ids": tokens, "labels": tokens} | (
            {"attention_mask": mask} if has_mask else {}
        )

    return [row(ids) for ids in texts]


def with_padding(folder, rows, pad, loss=None, collator=default_data_collator):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token_id = pad
    parts = {"train_dataset": rows, "data_collator": collator, "processing_class": tokenizer}
    return ftmagic.check(trainer_of(folder, loss, **parts))


@pytest.mark.parametrize(
    ("pad", "side", "has_mask"),
    [
        (0, "right", True),
        (0, "right", False),
        (1, "right", False),
        (1, "left", True),
        (0, "left", False),
    ],
)
def test_padding_that_carries_loss_is_counted(folder, texts, pad, side, has_mask):
    report = with_padding(folder, padded(texts, pad, side, has_mask), pad)
    trained = len(texts) * (WIDTH - 1)
    real = sum(len(ids) - (side == "right") for ids in texts)
    assert (complaints(report), trained_tokens(report)) == (["padding-trained"], trained)
    assert f"{trained - real} of {trained} trained" in finding(report, "padding-trained").message


def test_padding_that_only_a_real_batch_has(folder, texts):
    def collator(rows):
        ids = [row["input_ids"] for row in rows]
        return default_data_collator(padded(ids, 0, width=max(map(len, ids))))

    rows = [{"input_ids": ids} for ids in texts]
    assert complaints(with_padding(folder, rows, 0, collator=collator)) == ["padding-trained"]


def test_a_stop_token_that_the_mask_hides_is_no_padding(folder, texts):
    rows = [
        row
        | {
            "labels": ids + [-100] * (WIDTH - len(ids)),
            "attention_mask": [int(each != 0) for each in row["input_ids"]],
        }
        for ids, row in zip(texts, padded(texts, 0), strict=True)
    ]
    assert complaints(with_padding(folder, rows, 0)) == []


@pytest.mark.parametrize(("pad", "expected"), [(1, []), (0, ["pad-is-eos"])])
def test_a_loss_that_ignores_the_pad_token(folder, texts, pad, expected):
    def loss(model, inputs, items):
        losses = token_losses(model, inputs, ignore_index=pad)
        return losses.sum() / losses.count_nonzero()

    report = with_padding(folder, padded(texts, pad), pad, loss)
    assert complaints(report) == expected
    assert trained_tokens(report) == sum(len(ids) - 1 - (pad == 0) for ids in texts)


def mean(model, inputs, items):
    return model(**inputs).loss


def stock(model, inputs, items):
    return model(**inputs, num_items_in_batch=items).loss


def focal(model, inputs):
    losses = token_losses(model, inputs)
    return (1 - (-losses).exp()) ** 2 * losses


def accumulating(steps):
    return {"gradient_accumulation_steps": steps}


@pytest.mark.parametrize(
    ("loss", "steps", "said"),
    [
        (mean, 4, "4 times too large"),
        (lambda m, i, items: focal(m, i).sum() / i["attention_mask"].sum(), 2, "2 times too large"),
        (lambda *given: stock(*given) / 4, 4, "too small"),
        (lambda m, i, items: token_losses(m, i).sum(), 1, "tokens once too seldom"),
        (lambda m, i, items: mean(m, i, items) / items, 1, "tokens once too often"),
    ],
    ids=["mean", "mean of another", "divided again", "sum", "mean over the count"],
)
def test_a_loss_that_is_scaled_wrongly(folder, loss, steps, said):
    report = ftmagic.check(trainer_of(folder, loss, accumulating(steps)))
    assert complaints(report) == ["loss-scaled-wrongly"]
    assert said in finding(report, "loss-scaled-wrongly").message


def test_the_factor_is_that_of_a_real_run_and_the_cure_works(folder):
    def first_norm(trainer):
        trainer.train()
        return trainer.state.log_history[0]["grad_norm"]

    arguments = accumulating(4) | {"max_steps": 1}
    expected = first_norm(trainer_of(folder, None, arguments))
    assert first_norm(trainer_of(folder, mean, arguments)) == pytest.approx(4 * expected, rel=0.2)
    report = ftmagic.check(trainer := trainer_of(folder, mean, arguments))
    exec(finding(report, "loss-scaled-wrongly").fix.split("`")[-2])
    assert finding(ftmagic.check(trainer), "loss-scaled-wrongly").level == "ok"
    assert first_norm(trainer) == pytest.approx(expected, rel=0.2)


def test_a_loss_function_that_returns_a_mean(folder):
    def function(outputs, labels, num_items_in_batch):
        return cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:])

    report = ftmagic.check(trainer_of(folder, None, accumulating(4), compute_loss_func=function))
    assert "4 times too large" in finding(report, "loss-scaled-wrongly").message


def test_a_subclass_of_trls_trainer_that_shifts_and_drops_the_count(folder):
    class Theirs(SFTTrainer):
        def compute_loss(self, model, inputs, **others):
            labels = inputs["labels"].roll(-1, 1).index_fill(1, torch.tensor(-1), -100)
            return super().compute_loss(model, inputs | {"labels": labels})

    trainer = own.sft_trainer(folder, **accumulating(4))
    trainer.__class__ = Theirs
    assert {"labels-misaligned", "loss-scaled-wrongly"} <= {*complaints(ftmagic.check(trainer))}


@pytest.mark.parametrize(
    "build",
    [
        lambda f, **a: trainer_of(f, lambda m, i, items: focal(m, i).sum() / items / 2, a),
        lambda f, **a: trainer_of(f, lambda *given: mean(*given) / 4, a),
        lambda f, **a: own.sft_trainer(f, loss_type="dft", padding_free=True, max_length=None, **a),
        lambda f, **a: own.sft_trainer(f, packing=True, max_length=48, **a),
    ],
    ids=["another loss", "a mean divided by hand", "dft without padding", "packed"],
)
def test_a_loss_that_is_scaled_rightly_passes(folder, build):
    report = ftmagic.check(build(folder, **accumulating(4)))
    assert complaints(report) == []
    for id in ("labels-misaligned", "padding-trained", "loss-scaled-wrongly"):
        assert finding(report, id).level == "ok"


def test_label_smoothing_is_reported_only_where_the_library_adds_up_its_means(folder):
    arguments = accumulating(4) | {"label_smoothing_factor": 0.1}
    expected = [] if smooths_labels_by_update() else ["loss-scaled-wrongly"]
    assert complaints(ftmagic.check(trainer_of(folder, None, arguments))) == expected
