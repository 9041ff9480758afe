"""An export replaces nothing unasked, is published only once it has passed, and names no row."""

import errno
import shutil
from pathlib import Path

import mlflow
import pytest

import ftmagic
from ftmagic.export import ollama
from ftmagic.export.outcome import Outcome
from ftmagic.records.files import files_under
from ftmagic.ui.cli import main
from tests.inference.test_handing_over import needs
from tests.support.mock_hub import MAY_WRITE, MockHub
from tests.support.tiny import CHATML, colour_rows

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def run(recipe, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", MAY_WRITE)
    return ftmagic.train(recipe(system="Be brief.", learning_rate=3e-3))


@pytest.fixture
def differing(run, monkeypatch):
    """Its exports lose the system prompt."""
    monkeypatch.setattr("ftmagic.export.weights.with_its_defaults", lambda *_: CHATML)
    monkeypatch.setattr(
        "ftmagic.serving.mlflow_model.Settings.model_dump_json",
        lambda it: it.__pydantic_serializer__.to_json(it, exclude={"format": {"system"}}).decode(),
    )
    return run


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in files_under(folder)}


def test_a_model_that_is_there_goes_only_with_overwrite(run, hub):
    stale = {"model-00001-of-00002.safetensors", "adapter_config.json"}
    theirs = {"vae.safetensors", "models/old.safetensors"}
    for folder in map(Path, ("repository", "folder")):
        (folder / "models").mkdir(parents=True)
        for name in (*stale, *theirs, "README.md"):
            (folder / name).write_text("theirs")
    hub.repositories[hub.add("us/taken", Path("repository"))].is_private = True
    for folder, asked in (
        (Path("repository"), ("hub", "us/taken")),
        (Path("folder"), ("merged", "folder")),
    ):
        with pytest.raises(ftmagic.FtmagicError, match="overwrite=True"):
            run.export(*asked)
        assert (folder / "README.md").read_text() == "theirs"
        assert run.export(*asked, overwrite=True).ok
        assert names_in(folder) & {*stale, *theirs, "config.json"} == {*theirs, "config.json"}
    with pytest.raises(ftmagic.FtmagicError, match="what this run itself needs"):
        run.export("merged", run.recipe.model, overwrite=True)


def test_a_full_disk_costs_no_file_that_was_saved_meanwhile(run, monkeypatch):
    copy = shutil.copyfileobj

    def fill_up(reader, writer, *more):
        if Path("out").absolute() not in Path(writer.name).absolute().parents:
            return copy(reader, writer, *more)
        Path("out/thesis.docx").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", fill_up)
    with pytest.raises(ftmagic.FtmagicError, match="No space left"):
        run.export("adapter", "out")
    assert names_in(Path("out")) == {"thesis.docx"}
    with pytest.raises(ftmagic.FtmagicError, match="No space left"):
        run.predict(["sky?"], to="out/answers.csv")
    Path("out/answers.csv").write_text("theirs")
    with pytest.raises(ftmagic.FtmagicError, match="overwrites nothing"):
        run.predict(["sky?"], to="out/answers.csv")


def test_a_runs_mirror_gets_no_model_and_no_token(recipe, hub, tiny_model, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", MAY_WRITE)
    mirror = MockHub()
    try:
        name = mirror.add("tests/only-mirrored", tiny_model)
        run = ftmagic.train(recipe(model=name, hub_endpoint=mirror.url))
        export = run.export("hub", "us/from-a-mirror", force=True)
    finally:
        mirror.close()
    assert (export.uri, mirror.tokens) == (f"{hub.url}/us/from-a-mirror", {None})


def test_a_pushed_model_names_no_path_source_or_row(recipe, hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", MAY_WRITE)
    rows = "".join(
        f"{row['prompt'].replace(',', '')},secret {n % 2}\n" for n, row in enumerate(colour_rows())
    )
    Path("secret_rows.csv").write_text(f"prompt,completion\n{rows}")
    Path("secret.py").write_text("def judge(completions): return [1] * len(completions)")
    Path("secret.jinja").write_text(CHATML)
    keys = {"data": "secret_rows.csv", "eval_data": 4, "metrics": ["accuracy", "secret.py:judge"]}
    keys |= {"output": "secret", "chat_template": "secret.jinja", "trainer": {"run_name": "secret"}}
    ftmagic.train(recipe(**keys)).export("hub", "us/discreet", force=True)
    pushed = files_under(hub.repositories["us/discreet"].revisions["main"])
    for path in pushed:
        assert b"secret" not in path.read_bytes(), path
        assert bytes(tmp_path.parent) not in path.read_bytes(), path
    assert "source: $data" in pushed[0].read_text()


@pytest.mark.full_stack
def test_one_that_differs_is_not_pushed_or_registered_and_fails_the_job(
    differing, hub, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/mlflow.db")
    with pytest.raises(ftmagic.FtmagicError, match=r"(?s)not pushed.*force=True.*DIFFERS"):
        differing.export("hub", "us/differs")
    assert names_in(pushed := hub.repositories["us/differs"].revisions["main"]) == set()
    with pytest.raises(ftmagic.FtmagicError, match="not logged in MLflow"):
        differing.export("mlflow", name="router")
    assert mlflow.MlflowClient().search_registered_models() == []
    assert main(["export", str(differing.path), "merged", "local"]) == 1
    assert main(["export", str(differing.path), "hub", "us/differs", "--force"]) == 0
    assert "model.safetensors" in names_in(pushed)


@pytest.mark.slow
@pytest.mark.full_stack
@needs("ollama")
def test_one_that_differs_leaves_ollama_as_it_was(run, tmp_path, monkeypatch):
    with ollama.own_ollama(tmp_path) as (server, _):
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        run.export("ollama", "colours", quantization="f16", force=True)
        before = server.ask("/api/tags")["models"]
        assert [each["name"] for each in before] == ["colours:latest"]
        monkeypatch.setattr(ollama.InOllama, "reads_as", lambda *_: False)
        with pytest.raises(ftmagic.FtmagicError, match="not left in Ollama"):
            run.export("ollama", "colours", overwrite=True)
        assert server.ask("/api/tags")["models"] == before


@pytest.mark.parametrize(
    ("alike", "scores", "passes"),
    [(1, None, False), (4, None, False), (5, None, True), (1, 0.0, False), (1, 0.9, True)],
)
def test_without_a_score_that_could_fall_most_answers_must_be_alike(alike, scores, passes):
    scored = (
        {} if scores is None else {"metric": "accuracy", "score": scores, "trained_score": scores}
    )
    tried = {"program": "Ollama", "prompts": 8, "same_tokens": 8, "adapter_effect": 1, "rows": 50}
    assert Outcome(same_answers=alike, **tried, **scored).ok is passes
