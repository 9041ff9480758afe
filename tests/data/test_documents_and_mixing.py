import random
from pathlib import Path

import numpy as np
import pytest

import ftmagic
from ftmagic import DataError
from ftmagic.data.sources import sampled, times_in_an_epoch
from ftmagic.records.data import NO_LOSS
from tests.support.labels import label
from tests.support.reports import finding
from tests.support.rows import chat, read
from tests.support.tiny import MAY_LEAK, colour_rows, make_tokenizer

pytestmark = pytest.mark.usefixtures("in_process")


def manual(pages=6):
    texts = {
        f"manual/{'test/' * (page % 2)}{page}.{'txt' if page == 2 else 'md'}": "\n\n".join(
            f"Page {page} says thing {number}." for number in range(12)
        )
        for page in range(pages)
    }
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return texts


def test_a_file_in_a_folder_is_a_document_and_a_single_txt_is_lines():
    texts = manual()
    assert [row["text"] for row in read("manual")[0]] == [texts[name] for name in sorted(texts)]
    assert len(read("manual/0.md")[0]) == len(read("manual/2.txt", documents=True)[0]) == 1
    assert len(read("manual/2.txt")[0]) == 12
    assert len(read("manual", documents=False)[0]) == 6 * 12
    with pytest.raises(DataError, match="`documents` has no meaning"):
        read(colour_rows(), documents=True)


@pytest.mark.parametrize("bos", [None, "<s>"])
def test_a_split_document_loses_no_token_and_breaks_between_paragraphs(bos):
    tokenizer, rng = make_tokenizer(bos=bos), random.Random(0)
    for _ in range(30):
        longest, limit = rng.choice([(4, 40), (30, 40), (4, 2)])
        words = ["sky", "漢字", "007"]
        text = "\n\n".join(" ".join(rng.choices(words, k=rng.randint(1, longest))) for _ in "x" * 9)
        pieces = label(tokenizer, {"text": text, "document": True}, max_length=limit)[0].sequences
        learnt = [[each for each in piece.labels if each != NO_LOSS] for piece in pieces]
        assert [id for ids in learnt for id in ids] == label(tokenizer, {"text": text})[0].ids[1:]
        assert all(len(piece.ids) <= limit and not piece.faults for piece in pieces)
        if (longest, limit) == (4, 40):
            assert all(tokenizer.decode(ids).endswith("\n\n") for ids in learnt[:-1])


def test_documents_train_whole_and_a_second_run_goes_on_with_instructions(recipe):
    manual()
    whole = ftmagic.plan(recipe(data="manual", eval_data=2)).to_dict()["data"]
    run = ftmagic.train(recipe(data="manual", eval_data=2, max_length=64))
    split = run.report.to_dict()["data"]
    assert whole["rows_truncated"] == split["rows_truncated"] == 0
    assert split["rows"] > whole["rows"] >= 4
    assert split["trained_tokens"] == whole["trained_tokens"]
    assert "6 rows became" in repr(run.report)
    assert read(run.path / "data/train.jsonl", columns={"text": "text"})[0] == read("manual")[0]
    cut = ftmagic.plan(recipe(data="manual", eval_data=2, max_length=64, long_rows="cut"))
    assert cut.to_dict()["data"]["rows_truncated"] == 6
    assert ftmagic.train(recipe(model=str(run.path)), "instructed").status == "finished"


def test_a_sample_is_seeded_even_and_in_order():
    samples = [list(sampled(range(10), 3, seed)) for seed in range(600)]
    assert all(each == sorted(set(each)) and len(each) == 3 for each in samples)
    assert np.ptp(np.bincount(np.ravel(samples))) < 50
    rows, summary = read(colour_rows(), sample=3)
    assert rows == read(colour_rows(), sample=3)[0] != read(colour_rows(), limit=3)[0]
    assert (summary.rows, summary.sampled_from) == (3, len(colour_rows()))


def test_a_weight_is_met_exactly_in_each_epoch():
    times = times_in_an_epoch(np.repeat([0, 0.01, 0.5, 1, 2.5], 10), seed=1).reshape(5, 10)
    assert times.sum(axis=1).tolist() == [0, 1, 5, 10, 25]
    assert set(times[4]) == {2, 3}


def test_sources_mix_by_weight_and_each_has_its_evaluation_loss(recipe):
    colours, sums = colour_rows()[:8], [{"prompt": f"{n}+1", "completion": n + 1} for n in range(8)]
    mixed = [{"source": colours}, {"source": sums, "weight": 3}]
    report = ftmagic.plan(recipe(data=mixed, eval_data="none"))
    assert report.to_dict()["data"]["rows"] == 8 + 24
    assert finding(report, "duplicate-rows").level == "ok"
    both = ftmagic.train(
        recipe(data=mixed, eval_data=[{"source": colours}, {"source": sums}], **MAY_LEAK)
    )
    alone = ftmagic.train(recipe(data=mixed, eval_data=sums, **MAY_LEAK), "alone")
    last = both.history.iloc[-1]
    assert last["eval_loss_source_4"] == pytest.approx(alone.history.iloc[-1]["eval_loss"])
    low, high = sorted(last[["eval_loss_source_3", "eval_loss_source_4"]])
    assert low < last["eval_loss"] < high
    assert repr(both).count("of list, from") == 2
    assert read(both.path / "data/train.jsonl")[0][-1]["weight"] == 3


def test_what_does_not_reach_the_model_is_a_finding(recipe):
    turns = chat("q", "a")
    manual(1)
    Path("manual/scan.pdf").write_text("")
    rows = [{"messages": [turns[0] | {"name": "Ann"}, turns[1] | {"rationale": "so"}]}]
    report = ftmagic.plan(recipe(data=[{"source": rows}, "manual"], system="Be brief."))
    assert finding(report, "turn-keys-not-read").evidence == "list, row 0 (rationale, name)"
    assert finding(report, "system-prompt-unused").evidence == "manual/0.md"
    assert finding(report, "files-not-read").evidence == "manual/scan.pdf"
