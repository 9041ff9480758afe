"""Every fenced example in the manual, with a tiny model under the real one's name."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import yaml

import ftmagic
from ftmagic.records.ladder import ENGLISH_EMBEDDER
from ftmagic.ui.cli import main
from tests.support.encoders import make_encoder, tickets
from tests.support.importing import Import
from tests.support.mock_teacher import MockTeacher
from tests.support.tiny import COLOURS, colour_feedback, colour_pairs, colour_rows, make_model

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {
    page.stem: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
}
MARKS = dict.fromkeys(("results", "thresholds"), pytest.mark.full_stack)  # they export to MLflow


@pytest.fixture(scope="module")
def half_trained(tiny_model, tmp_path_factory):
    """Right in some of its samples, so that a reward has something to tell apart."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = make_model(tmp_path_factory.mktemp("docs"), max_position_embeddings=512)
    model, tokenizer = (k.from_pretrained(folder) for k in (AutoModelForCausalLM, AutoTokenizer))
    asked = "<|im_start|>user\nsky?<|im_end|>\n<|im_start|>assistant\n"
    texts = [f"{asked}{colour}<|im_end|>" for colour in ("blue", "red")]
    rows = [tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(40):
        sum(model(ids, labels=ids).loss for ids in rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def notebook(shell, hub, lent, half_trained, in_process, monkeypatch):
    """With the variables and files that the examples take for granted."""
    hub.add(MODEL, half_trained)
    monkeypatch.setattr(hub, "repositories", dict(hub.repositories))
    lent(ENGLISH_EMBEDDER, make_encoder(Path("encoder").absolute()))
    rows = pd.DataFrame(colour_rows()[:8])
    for name in ("rows.jsonl", "tickets/a.jsonl", "set/en/train.jsonl"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        rows.to_json(name, orient="records", lines=True)
    rows.set_axis(["Body", "Team"], axis=1).to_excel("old.xlsx", sheet_name="March", index=False)
    card = {"configs": [{"config_name": "en", "data_files": "en/train.jsonl"}]}
    Path("set/README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    hub.add("owner/name", Path("set").absolute())
    Import("llamafactory.yaml")
    shell.push(
        {
            "ftmagic": ftmagic,
            "tickets": rows.set_axis(["text", "category"], axis=1),
            "requests": pd.DataFrame(
                [[f"{n} of us, to {city}", city, n] for n, city in enumerate(COLOURS, 2)],
                columns=["text", "city", "guests"],
            ),
            "pairs": colour_pairs()[:8],
            "feedback": colour_feedback()[:8],
            "questions": [{"question": "sky?", "answer": "blue"}] * 4,
        }
    )
    return shell


def in_a_shell(line):
    """As far as can be: `make test` is what is running, and there is no workspace."""
    match shlex.split(line, comments=True):
        case ["make", target]:
            subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)
        case ["databricks", "bundle", "deploy", "--var", given]:
            assert names_in(given) <= bundle()["variables"].keys()
        case ["databricks", "bundle", "run", job, "--params", given]:
            parameters = bundle()["resources"]["jobs"][job]["parameters"]
            assert names_in(given) <= {each["name"] for each in parameters}
        case ["ftmagic", *words]:
            assert main(words) == 0
        case _:
            pytest.fail(f"nothing runs `{line}`")


def bundle():
    return yaml.safe_load((ROOT / "databricks" / "databricks.yml").read_text())


def names_in(pairs):
    return {pair.partition("=")[0] for pair in pairs.split(",")}


@pytest.fixture
def workspace():
    with MockTeacher(lambda text: "billing" if len(text) % 2 else "delivery") as mock:
        os.environ.update(DATABRICKS_HOST=mock.host, DATABRICKS_TOKEN="token")
        os.environ["DATABRICKS_CONFIG_FILE"] = os.devnull
        yield


@pytest.mark.parametrize("page", [pytest.param(p, marks=MARKS.get(p, ())) for p in EXAMPLES])
def test_it_runs(page, notebook, request):
    if page == "labelling":
        request.getfixturevalue("workspace")
    if page == "results":
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path('mlflow.db').absolute()}"
    if page in ("methods", "results", "importing", "predicting", "scores"):
        run = ftmagic.train(ftmagic.Recipe(model=MODEL, data="rows.jsonl", max_steps=2))
        notebook.push({"run": run, "helper": run, "adapter": run.adapter})
    if page == "README":
        notebook.user_ns.pop("tickets").to_csv("tickets.csv", index=False)
    if page == "results":
        columns = {"prompt": "text", "completion": "category"}
        recipe = ftmagic.Recipe(model="tfidf", data=notebook.user_ns["tickets"], columns=columns)
        notebook.push({"router": ftmagic.train(recipe, "router")})
    if page == "thresholds":
        router = ftmagic.train(ftmagic.Recipe(model="tfidf", data=tickets(700)), "router")
        notebook.push({"router": router, "tickets": tickets(9, 1)})
    if page == "scores":
        unseen = pd.DataFrame(colour_rows()[8:]).set_axis(["text", "category"], axis=1)
        notebook.push({"tickets": unseen.assign(old_system="red")})
    for language, text in EXAMPLES[page]:
        if language == "sh":
            for line in text.splitlines():
                in_a_shell(line)
        elif language == "yaml":
            model = f"model: {MODEL}\n" * ("model:" not in text)
            notebook.run_cell(f"%%finetune\n{model}{text}").raise_error()
        elif language != "text":
            notebook.run_cell(text).raise_error()
    runs = [each for each in notebook.user_ns.values() if isinstance(each, ftmagic.Run)]
    assert {each.status for each in runs} <= {"finished"}
