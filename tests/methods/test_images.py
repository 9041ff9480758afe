"""Supervised tuning on images, on tiny random models with their families' own processors."""

import base64
import shutil
from io import BytesIO

import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.modeling_outputs import BaseModelOutput
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

import ftmagic
from ftmagic.engine import image_features
from ftmagic.runs import previewer
from ftmagic.runs.worker import flow
from ftmagic.runs.worker.job import Job
from ftmagic.serving.vision import Vision
from ftmagic.ui.form.row_preview import TOKEN_KEYS
from tests.support.reports import complaints, errors, finding
from tests.support.seeing import SEEING, make_seeing, painted

pytestmark = pytest.mark.usefixtures("in_process")

SYSTEM = "Name the colour of this, please."


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return make_seeing("idefics3", tmp_path_factory.mktemp("smol"))


@pytest.fixture
def seeing(recipe, smol):
    return lambda **keys: recipe(**{"model": smol, "data": painted(9), "system": SYSTEM} | keys)


def asked(image, system=SYSTEM):
    opening = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
    return [*opening, {"role": "user", "content": [{"type": "image", "image": image}]}]


def trainer_of(asked, monkeypatch):
    """As it is about to train, with adapters that are not zero."""
    held = []
    monkeypatch.setattr(flow, "train", lambda job, trainer, *_: held.append(trainer) or 1 / 0)
    with pytest.raises(ftmagic.RunError, match="ZeroDivisionError") as caught:
        ftmagic.train(asked)
    for name, weight in held[0].model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return held[0], caught.value.result.report


@pytest.mark.parametrize("vision", [False, True])
@pytest.mark.parametrize("kind", SEEING)
def test_loss_and_gradients_are_those_of_trls_vision_path(
    seeing, kind, vision, tmp_path, monkeypatch
):
    folder, rows = make_seeing(kind, tmp_path / kind, monkeypatch), painted(5)
    for row in rows:  # in an image of one colour, a tower's attention has nothing to learn
        row["image"].paste("white", (0, 0, 6, 6))
    keys = {"model": folder, "data": rows, "lora": {"vision": vision}, "image_size": 32}
    trainer, report = trainer_of(seeing(**keys), monkeypatch)
    used = report.to_dict()["observed"]["techniques"]
    gives_way = kind == "gemma3" and transformers.__version__ < "5"
    assert finding(report, "fast-path-differs").level == ("fixed" if gives_way else "ok")
    if not gives_way:
        assert ("image_features" in used, "packing" in used) == (not vision, kind == "idefics3")
    trained = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    assert any("vis" in name for name in trained) == vision

    trainer.model.zero_grad()
    ours = trainer.training_step(trainer.model, {"rows": list(trainer.train_dataset)})
    trainer.use(())
    processor = AutoProcessor.from_pretrained(folder)
    examples = [
        {"image": row["image"], "prompt": asked(None)}
        | {"completion": [{"role": "assistant", "content": row["label"]}]}
        for row in rows
    ]
    for each in examples:
        del each["prompt"][-1]["content"][0]["image"]
    batch = DataCollatorForVisionLanguageModeling(processor, completion_only_loss=True)(examples)
    # TRL also learns the line break that the template writes after the stop token.
    batch["labels"][batch["labels"] == processor.tokenizer.encode("\n")[-1]] = -100
    theirs = trainer.model(**batch, use_cache=False).loss
    expected = torch.autograd.grad(theirs, [*trained.values()], materialize_grads=True)
    found, expected = (
        torch.cat([each.flatten() for each in part])
        for part in ([p.grad for p in trained.values()], expected)
    )
    assert float(ours) == pytest.approx(theirs.item(), rel=1e-4)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("kind", SEEING)
def test_it_learns_scores_predicts_and_exports(seeing, kind, tmp_path, monkeypatch):
    folder, unseen = make_seeing(kind, tmp_path / kind, monkeypatch), painted(6, seed=1)
    keys = {"max_steps": 40, "learning_rate": 4e-3, "eval_data": painted(12, 2), "image_size": 32}
    run = ftmagic.train(seeing(model=folder, data=painted(24), keep="last", **keys))
    scores, labels = run.scores.to_dict(), [row["label"] for row in unseen]
    assert [scores[side]["accuracy"]["value"] for side in ("tuned", "baseline")] == [1, 1]
    assert "data:image/jpeg" in run.report._repr_html_()
    assert run.predict(pd.DataFrame(unseen)).prediction.tolist() == labels
    assert run.generate([asked(row["image"], None) for row in unseen]) == labels

    export = run.export("merged")
    assert export.same_answers == export.same_tokens == export.prompts
    processor = AutoProcessor.from_pretrained(export.path)
    model = AutoModelForImageTextToText.from_pretrained(export.path, dtype=torch.float32)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    inputs = processor.apply_chat_template(
        asked(unseen[1]["image"], None), return_tensors="pt", **options
    )
    if kind == "idefics3":
        inputs.pop("token_type_ids", None)  # of the tiny tokenizer, under transformers 4
    answer = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(answer, skip_special_tokens=True) == labels[1]


def test_each_images_features_are_computed_once_and_a_resumed_run_is_the_same(seeing, monkeypatch):
    opened, recipe = [], seeing(max_steps=6, batch_size=5, learning_rate=1e-3)

    def noting(self, images, usual=Vision.pixels):
        opened.extend(images)
        return usual(self, images)

    with monkeypatch.context() as patch:
        patch.setattr(Vision, "pixels", noting)
        patch.setattr(flow, "verify_plan", lambda job, planner, it, *_: it.follow(it.plan))
        whole = ftmagic.train(recipe, "whole")
    assert len(opened) == len(set(opened)) == 9
    with monkeypatch.context() as patch:
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 2))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(recipe)
    next(ftmagic.open_run("run").path.glob("data/images/*")).write_bytes(b"cut short")
    assert ftmagic.train(recipe).history.loss.equals(whole.history.loss)


def test_features_that_are_no_field_of_the_towers_output_are_kept():
    def output():  # as Idefics3 gives it under transformers 5.17
        made = BaseModelOutput(last_hidden_state=torch.ones(1, 9))
        made.pooler_output = torch.ones(1, 2)
        return made

    kept = image_features._joined([image_features._moved(output(), "cpu") for _ in range(3)])
    assert (kept.pooler_output.shape, kept.last_hidden_state) == ((3, 2), None)


def test_the_exports_take_images_or_say_that_they_do_not(seeing, tmp_path):
    import mlflow

    run, image = ftmagic.train(seeing(image_size=32)), painted(1)[0]["image"]
    for format in ("adapter", "mlflow"):
        export = run.export(format, tmp_path / format)
        assert export.same_answers == export.same_tokens == export.prompts
    image.save(saved := BytesIO(), "PNG")
    served = mlflow.pyfunc.load_model(str(export.path))
    answers = served.predict(pd.DataFrame({"image": [saved.getvalue()]}))
    assert answers.prediction.tolist() == run.predict([image]).prediction.tolist()
    with pytest.raises(ftmagic.FtmagicError, match="reads images"):
        run.export("gguf")
    with pytest.raises(ftmagic.DataError, match="no column `image`"):
        run.predict(pd.DataFrame({"prompt": ["sky?"], "other": [1]}))
    predicted = run.predict([image, b"no image"], constrain=False, max_new_tokens=2)
    assert (predicted.prediction.isna().tolist(), "damaged" in predicted.reason[1]) == ([0, 1], 1)


def test_a_limit_on_the_size_lowers_the_tokens_and_is_exported(seeing, tmp_path, monkeypatch):
    folder = make_seeing("qwen3_vl", tmp_path / "qwen", monkeypatch)
    rows = [row | {"image": row["image"].resize((64, 64))} for row in painted(3)]
    usual = ftmagic.plan(seeing(model=folder, data=rows)).to_dict()["data"]["images"]
    run = ftmagic.train(seeing(model=folder, data=rows, image_size=32, max_steps=1))
    assert (usual["most_tokens"], run.report.to_dict()["data"]["images"]["most_tokens"]) == (64, 16)
    export = run.export("merged")
    assert export.same_tokens == export.prompts


def test_an_image_carries_no_loss_and_is_never_cut(seeing):
    turns = [{"role": "user", "content": "sky?"}, {"role": "assistant", "content": "blue"}]
    rows = [{"messages": turns + asked(painted(1)[0]["image"], None) + turns[1:]}]

    def data(**keys):
        keys |= {"data": rows, "system": None, "train_on": "everything"}
        return ftmagic.plan(seeing(**keys)).to_dict()["data"]

    whole = data()
    image = whole["images"]["most_tokens"]
    assert whole["trained_tokens"] == whole["tokens"] - 1 - image
    cut = data(max_length=whole["tokens"] - 10)
    assert cut["trained_tokens"] == cut["tokens"] - 1 < whole["tokens"] - image


def test_the_trial_refuses_a_model_that_does_not_see(seeing, smol, tmp_path):
    assert finding(ftmagic.check(seeing()), "image-ignored").level == "ok"
    model = AutoModelForImageTextToText.from_pretrained(shutil.copytree(smol, tmp_path / "blind"))
    torch.nn.init.zeros_(model.model.connector.modality_projection.proj.weight)
    model.save_pretrained(tmp_path / "blind")
    assert errors(ftmagic.check(seeing(model=tmp_path / "blind"))) == ["image-ignored"]


def test_what_takes_no_images_is_refused_by_name(seeing, tiny_model):
    assert (
        "no processor" in finding(ftmagic.plan(seeing(model=tiny_model)), "model-unusable").message
    )
    with pytest.raises(ftmagic.RecipeError, match="`method: sft` alone"):
        ftmagic.plan(seeing(method="dpo", columns={"image": "image"}))
    pair = {"messages": asked(painted(1)[0]["image"]), "chosen": "red", "rejected": "blue"}
    with pytest.raises(ftmagic.DataError, match="`method: dpo` does not take images"):
        ftmagic.plan(seeing(method="dpo", data=[pair]))
    rows = [{"question": "Which?", "answer": row["label"], "image": "a.png"} for row in painted(3)]
    assert "images-unused" in complaints(ftmagic.plan(seeing(data=rows)))


@pytest.mark.parametrize("kind", SEEING)
def test_the_panel_and_the_form_show_an_image_as_the_model_gets_it(
    seeing, kind, tmp_path, monkeypatch
):
    wide = Image.new("RGB", (96, 32), "red")
    wide.paste("blue", (48, 0, 96, 32))
    folder, rows = make_seeing(kind, tmp_path / kind, monkeypatch), [{"image": wide, "label": "a"}]
    asked = seeing(model=folder, data=rows * 2)
    (shown,) = ftmagic.plan(asked)._state.facts.data.images.thumbnails
    seen = Image.open(BytesIO(base64.b64decode(shown.jpeg)))
    assert (seen.width == seen.height) == (not kind.startswith("qwen"))
    left, right = (seen.getpixel((x, seen.height // 2)) for x in (1, seen.width - 2))
    assert (left[0] > 200 > 60 > left[2], right[2] > 200 > 60 > right[0]) == (True, True)
    if kind == "idefics3":
        keys = asked.model_dump(mode="json", include=TOKEN_KEYS)
        turns = [{"role": "user", "content": [{"type": "image", "image": wide}]}]
        rows = [{"messages": [*turns, {"role": "assistant", "content": "a"}]}]
        (reply,) = previewer.replies({}, True, **keys, data=rows)
        assert reply["thumbnails"][0]["jpeg"] == shown.jpeg
