"""From faulty rows, through a worker, to what the report and the panel say of them."""

import json
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import trl

import ftmagic
from ftmagic.data.tokens import Tokenized
from ftmagic.models.saving import edited
from ftmagic.runs.worker.job import Job
from ftmagic.ui.cli import main
from tests.support.labels import tokenizer_for
from tests.support.reports import complaints, errors, finding
from tests.support.rows import WITH_TOOLS, chat
from tests.support.tiny import colour_rows, make_model, make_tokenizer

pytestmark = pytest.mark.usefixtures("in_process")

SHARED = Path(__file__).parents[3] / "shared" / "data"


def test_every_row_is_accounted_for_and_each_fault_has_its_line(recipe):
    rows = [
        *({"messages": chat(f"q{number}", "a")} for number in range(3)),
        {"messages": chat("q0", "a")},
        {"messages": chat("", " ")},
        {"messages": chat("no answer")},
        {"messages": chat("z" * 60, "a")},
        {"messages": chat("q", "z" * 60)},
        {"messages": chat("q", "a<|im_end|>b")},
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report = ftmagic.plan(recipe(data="rows.jsonl", eval_data=rows[1:2], max_length=40))
    said = [(f.id, f.evidence) for f in report.findings if f.level == "warning"]
    assert sorted(said) == [
        ("assistant-mask-empty", "rows.jsonl, line 6"),
        ("duplicate-rows", "rows.jsonl, line 4"),
        ("empty-answers", "rows.jsonl, line 5"),
        ("empty-prompts", "rows.jsonl, line 5"),
        ("eval-rows-in-training", "rows.jsonl, line 2"),
        ("special-tokens-in-text", "rows.jsonl, line 9 (<|im_end|>)"),
        ("stop-token-not-trained", "rows.jsonl, line 8"),
        ("truncation-removes-answer", "rows.jsonl, line 7"),
    ]
    data = report.to_dict()["data"]
    assert (data["rows"], data["rows_dropped"], data["rows_truncated"]) == (3, 6, 0)
    assert sum(data["histogram"]["counts"]) == 10
    assert "|" in next(line for line in repr(report).splitlines() if line.startswith("Lengths"))


def test_max_length_follows_the_data_up_to_the_models_limit(recipe):
    data = ftmagic.plan(recipe()).to_dict()["data"]
    assert (data["max_length"], data["rows_truncated"]) == (data["longest"], 0)
    long_rows = [*colour_rows(), {"prompt": "q", "completion": "z" * 300}]
    data = ftmagic.plan(recipe(data=long_rows)).to_dict()["data"]
    assert (data["max_length"], data["rows_dropped"]) == (256, 1)
    assert "max-length-beyond-model" in errors(ftmagic.plan(recipe(data=long_rows, max_length=300)))


def test_with_nothing_left_to_learn_the_run_is_refused(recipe):
    report = ftmagic.plan(recipe(max_length=3, ignore=["truncation-removes-answer"]))
    assert errors(report) == ["no-rows-left"]
    assert "no-rows-left" in errors(ftmagic.plan(recipe(data=[WITH_TOOLS])))


def test_rows_that_the_template_cannot_carry_stop_the_run_until_they_are_waived(recipe):
    rows = [WITH_TOOLS, *colour_rows()]
    assert errors(ftmagic.plan(recipe(data=rows))) == ["template-drops-turns"]
    run = ftmagic.train(recipe(data=rows, ignore=["template-drops-turns"]))
    assert run.report.to_dict()["data"]["rows_dropped"] == 1


def test_preference_pairs_get_the_line_that_trains_on_the_chosen(recipe):
    with pytest.raises(ftmagic.DataError, match=r"\{prompt: prompt, completion: chosen\}"):
        ftmagic.plan(recipe(data=[{"prompt": "q", "chosen": "a", "rejected": "b"}]))


def test_thinking_mode_follows_the_data_and_is_the_same_in_use(recipe, tmp_path):
    template = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
    model = make_model(tmp_path / "thinker", tokenizer=make_tokenizer(template))

    def options(report):
        return report.to_dict()["data"]["template"]["options"]

    thoughtful = [{"prompt": "q", "completion": "<think>\nso\n</think>\n\na"}]
    assert options(ftmagic.plan(recipe(model=model, data=thoughtful))) == {"enable_thinking": True}
    asked = recipe(model=model, template_options={"enable_thinking": True})
    assert options(ftmagic.plan(asked)) == {"enable_thinking": True}
    run = ftmagic.train(recipe(model=model, max_steps=80, learning_rate=5e-3))
    assert (options(run.report), complaints(run.report)) == ({"enable_thinking": False}, [])
    assert run.generate(["grass?", "snow?"]) == ["green", "white"]


@pytest.mark.parametrize("how", ["zero", "alike"])
def test_special_tokens_that_were_never_trained_are_caught(recipe, tmp_path, how):
    stop = make_tokenizer().eos_token_id

    def untrain(model):
        if how == "zero":
            model.get_input_embeddings().weight[stop] = 1e-21
        else:
            head = model.get_output_embeddings().weight
            head[[stop, -1, -2]] = head[-3] + 1e-5 * torch.randn(3, head.shape[1])

    report = ftmagic.check(recipe(model=make_model(tmp_path / "base", change=untrain)))
    assert errors(report) == ["untrained-special-tokens"]
    assert "`<|im_end|>`," in finding(report, "untrained-special-tokens").message


def test_faulty_labels_are_named_and_no_prompt_is_on_both_sides(recipe):
    said = [(f"Order {n} is late", "delivery" if n % 2 else "billing") for n in range(120)]
    said += [(prompt.upper().replace(" ", "  "), label) for prompt, label in said]
    said += [("Pay", "Billing "), ("Refund?", "legal"), ("refund? ", "billing")] * 1
    said += [(f"Paid {n}", "Billing ") for n in range(5)]
    rows = [{"prompt": prompt, "completion": label} for prompt, label in said]
    report = ftmagic.plan(recipe(data=rows))
    assert finding(report, "answers-conflict").evidence == "Refund? → `legal` and `billing`"
    assert finding(report, "labels-near-duplicate").evidence == "`Billing` and `billing`"
    assert finding(report, "labels-rare").evidence == "`legal` (1)"
    assert report.settings["answers"].planned == "label"
    held_out = set(report.to_dict()["data"]["held_out_numbers"])
    assert len(held_out) > 40
    assert all((n in held_out) == (n + 120 in held_out) for n in range(120))
    as_text = ftmagic.plan(recipe(data=rows, answers="text"))
    assert (as_text.settings["answers"].planned, complaints(as_text)) == ("text", [])


def test_a_number_of_rows_is_evaluation_unless_it_leaves_none_to_train_on(recipe):
    few, every = (ftmagic.plan(recipe(eval_data=count)) for count in (3, 16))
    assert [each.to_dict()["data"]["eval_rows"] for each in (few, every)] == [3, 0]
    assert any("Hold out fewer rows" in finding.fix for finding in every.findings)


def test_a_rows_text_is_shown_as_text(recipe):
    hostile = "<script>alert(1)</script> {{ x }} `<q>` \x1b[31m</pre>"
    rows = [{"prompt": hostile, "completion": hostile, "<img src=x>`": ""}]
    report = ftmagic.plan(recipe(data=rows))
    tags, texts = set(), []
    page = HTMLParser()
    page.handle_starttag = lambda tag, attributes: tags.add(tag)
    page.handle_data = texts.append
    page.feed(report._repr_html_())
    assert not tags & {"script", "q", "img"}
    assert "".join(texts).count(hostile) == 2
    assert "<img src=x>" in "".join(texts)
    assert "<script>alert(1)</script>" in repr(report)
    assert "\x1b" not in repr(report)


def test_the_data_command_prints_rows_and_says_how_it_read_them(capfd):
    Path("rows.csv").write_bytes("Titre\nbody;team\nOù est le café à côté?;007\n".encode("cp1252"))
    assert main(["data", "rows.csv"]) == 1
    assert "--column prompt=body --column completion=team" in capfd.readouterr().err
    assert main(["data", "rows.csv", "--column", "prompt=body", "--column", "completion=team"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out) == {"messages": chat("Où est le café à côté?", "007")}
    assert "cp1252" in err
    assert "1 title line" in err


@pytest.mark.skipif(
    not SHARED.exists(), reason="the public sample files are not beside the checkout"
)
@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("formats/alpaca_en.json", "Alpaca", 256),
        ("formats/alpaca_zh.json", "Alpaca", 40),
        ("formats/messages_parts.jsonl", "messages", 20),
        ("formats/preference_sharegpt.json", "preference pairs", 64),
        ("formats/sharegpt_tools.json", "ShareGPT", 30),
        ("banking77/train.csv", "prompt and completion", 10_003),
        ("banking77/test.csv", "prompt and completion", 3080),
    ],
)
def test_public_files(capfd, name, shape, count):
    columns = ["--column=prompt=text", "--column=completion=category"] * name.endswith(".csv")
    assert main(["data", str(SHARED / name), *columns]) == 0
    out, err = capfd.readouterr()
    assert out.count("\n") == count
    assert f"as {shape}" in err


@pytest.mark.parametrize("reasoning", ["", "<think>\nso\n</think>\n\n"], ids=["same", "corrected"])
def test_a_stopped_run_of_an_earlier_release_never_mixes_labellings(recipe, reasoning):
    model = make_model(Path("model"), tokenizer=tokenizer_for("qwen3"))
    rows = [{"messages": chat(f"q{n}", reasoning + "a", "r", reasoning + "b")} for n in range(4)]
    asked = recipe(model=model, data=rows, ignore=["resume-stale-run", "resume-relabelled"])
    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr(Tokenized, "sequences", property(lambda row: [row, *row.more][-1:]))
        earlier.setattr(Job, "should_stop", property(lambda job: len(job.state.steps) >= 2))
        with suppress(KeyboardInterrupt):
            ftmagic.train(asked)
    with edited(ftmagic.open_run("run").path / "run.json") as manifest:
        manifest["ftmagic_version"] = "0.1.0"
    if reasoning:
        with pytest.raises(ftmagic.FtmagicError, match="would mix the two labellings"):
            ftmagic.train(asked)
    assert ftmagic.train(asked, fresh=bool(reasoning)).status == "finished"
