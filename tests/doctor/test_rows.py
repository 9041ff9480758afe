"""Data faults in the user's own trainer, seen through its own collator."""

import json

import pandas as pd
import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

import ftmagic
from ftmagic.doctor import batches
from tests.support.own import conversations, plain_trainer, sft_trainer
from tests.support.reports import complaints, errors, finding
from tests.support.rows import WITH_TOOLS
from tests.support.tiny import CHATML, colour_rows, make_model, make_tokenizer

PRINTS_TOOLS = "{{ tools | tojson }}" + CHATML.replace(
    "m.content", "m.content + (m.tool_calls | tojson if m.tool_calls else '')"
)


def texts(end="<|im_end|>"):
    return [{"text": f"{row['prompt']} {row['completion']}{end}"} for row in colour_rows()]


def with_stock_collator(folder, pad_token, rows):
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token=pad_token)
    parts = {
        "train_dataset": [{"input_ids": tokenizer(row["text"])["input_ids"]} for row in rows],
        "data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False),
    }
    return plain_trainer(folder, parts=parts)


def test_a_stop_token_masked_as_padding(tiny_model):
    trainer = with_stock_collator(tiny_model, "<|im_end|>", texts())
    batch = next(iter(trainer.get_train_dataloader()))
    stop = trainer.data_collator.tokenizer.eos_token_id
    assert stop in batch["input_ids"]
    assert stop not in batch["labels"]
    assert complaints(ftmagic.check(trainer)) == errors(ftmagic.check(trainer)) == ["pad-is-eos"]
    # Equal ids alone prove nothing: TRL masks by position.
    assert complaints(ftmagic.check(sft_trainer(tiny_model, rows=texts()))) == []
    assert complaints(ftmagic.check(with_stock_collator(tiny_model, "<|im_start|>", texts()))) == []


def test_rows_without_a_stop_token(tiny_model):
    report = ftmagic.check(with_stock_collator(tiny_model, "<|im_end|>", texts(end="")))
    assert complaints(report) == ["stop-token-not-trained"]
    blocks = [{"input_ids": ids, "labels": ids} for ids in ([*range(5, 45)], [*range(9, 49)])]
    assert (
        complaints(ftmagic.check(plain_trainer(tiny_model, parts={"train_dataset": blocks}))) == []
    )


def test_rows_that_trl_cuts_or_drops_are_counted(tiny_model):
    whole = [len(ids) for ids in sft_trainer(tiny_model).train_dataset["input_ids"]]
    trainer = sft_trainer(tiny_model, max_length=sorted(whole)[8] - 3)
    data = ftmagic.check(trainer).to_dict()["data"]
    assert data["rows_dropped"] == 16 - len(trainer.train_dataset) > 0
    assert data["rows_truncated"] > 0


def test_labels_that_are_all_masked(tiny_model):
    rows = [{"input_ids": [5, 6, 7], "labels": [5, -100, -100]}] * 4
    report = ftmagic.check(plain_trainer(tiny_model, parts={"train_dataset": rows}))
    assert errors(report) == ["assistant-mask-empty"]


def test_a_token_without_an_embedding_never_reaches_the_model(tiny_model):
    rows = [{"input_ids": [5, 9999, 0], "labels": [5, 6, 0]}] * 4
    report = ftmagic.check(plain_trainer(tiny_model, parts={"train_dataset": rows}))
    assert errors(report) == ["vocab-resize-mismatch"]
    assert finding(report, "trial-failed").level == "not_checked"


def test_text_that_already_has_its_bos(tmp_path):
    folder = make_model(tmp_path / "bos", tokenizer=make_tokenizer(bos="<s>"))
    tokenizer = AutoTokenizer.from_pretrained(folder)  # TRL's own tokenizing would add no second
    rows = [{"input_ids": tokenizer(f"<s>{row['text']}<|im_end|>").input_ids} for row in texts()]
    assert complaints(ftmagic.check(sft_trainer(folder, rows=rows))) == ["double-bos"]


def sharegpt():
    turns = [{"from": "human", "value": "sky?"}, {"from": "gpt", "value": "blue"}]
    return [{"conversations": turns}] * 4, CHATML


def string_arguments():
    row = json.loads(json.dumps(WITH_TOOLS))
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Oslo"}'
    return [row | {"tools": json.dumps(row["tools"])}] * 4, PRINTS_TOOLS


def two_schemas():
    rows = [{"messages": WITH_TOOLS["messages"][:1], "tools": [{name: "x"}]} for name in "ab"]
    return Dataset.from_pandas(pd.DataFrame(rows)), PRINTS_TOOLS


def read_by_pandas():
    table = pd.DataFrame({"label": ["red", None]})
    return Dataset.from_pandas(table).map(lambda row: {"text": f"It is {row['label']}"}), CHATML


def thinking():
    return conversations(), CHATML.replace("assistant\\n' }}", "assistant\\n<think>' }}")


@pytest.mark.parametrize(
    ("id", "case"),
    [
        ("sharegpt-roles-unmapped", sharegpt),
        ("template-drops-turns", lambda: ([WITH_TOOLS] * 4, CHATML)),
        ("tool-arguments-as-string", string_arguments),
        ("json-mixed-types", two_schemas),
        ("csv-values-rewritten", read_by_pandas),
        ("prompt-prefix-mismatch", thinking),
    ],
)
def test_a_fault_in_the_columns(tmp_path, id, case):
    rows, template = case()
    tokenizer = make_tokenizer(template)
    folder = make_model(tmp_path / "model", tokenizer=tokenizer, max_position_embeddings=1024)
    report = ftmagic.check(sft_trainer(folder, rows=rows))
    assert complaints(report) == [id], report


def test_packed_rows_are_compared_with_and_without_a_leak(tiny_model):
    trainer = sft_trainer(tiny_model, packing=True, max_length=64)
    assert finding(ftmagic.check(trainer), "packing-cross-attention").level == "ok"

    def with_a_mask(rows, collate=trainer.data_collator):
        batch = collate(rows)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    trainer.data_collator = with_a_mask
    assert complaints(ftmagic.check(trainer)) == ["packing-cross-attention"]


def test_of_many_rows_a_spread_and_the_longest_are_examined_and_it_says_so(tiny_model, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS", 3)
    rows = texts()
    rows[5] = {"text": "snow " * 40}
    trainer = sft_trainer(tiny_model, rows=rows, per_device_train_batch_size=1)
    report = ftmagic.check(trainer)
    assert report.to_dict()["observed"]["row_length"] >= len(trainer.train_dataset[5]["input_ids"])
    assert "(4 rows were examined.)" in finding(report, "double-bos").message


@pytest.mark.parametrize("column", ["labels", "completion_mask"])
def test_a_collator_that_throws_the_rows_own_labels_away(tiny_model, column):
    tokenizer, rows = AutoTokenizer.from_pretrained(tiny_model, pad_token="<|im_start|>"), []
    for row in texts():
        ids = tokenizer(row["text"])["input_ids"][-5:]
        marks = {"labels": [-100] * 4 + ids[-1:], "completion_mask": [0] * 4 + [1]}
        rows.append({"input_ids": ids, column: marks[column]})
    parts = {
        "train_dataset": Dataset.from_list([row for row in rows if len(row["input_ids"]) == 5])
    }
    if column == "labels":
        assert "labels-replaced" not in complaints(
            ftmagic.check(plain_trainer(tiny_model, parts=parts))
        )
    parts["data_collator"] = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    found = finding(ftmagic.check(plain_trainer(tiny_model, parts=parts)), "labels-replaced")
    assert (found.level, "(1 marked, 4 trained)" in found.evidence) == ("error", True)
