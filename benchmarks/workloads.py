"""The rows that the benchmarks train on, and the settings that every contestant shares."""

import csv
import json
import sys
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = Path(__file__).parents[2] / "shared" / "data"
ROWS_PER_UPDATE, MAX_LENGTH, RANK, RATE, SEED = 8, 512, 16, 2e-4, 42

_FILES = ("formats/alpaca_en.json", "banking77/ten_train.csv", "banking77/ten_system.txt")

Conversation = list[dict[str, str]]


def skip_without(samples: Path) -> None:
    if missing := [name for name in _FILES if not (samples / name).exists()]:
        print(f"Skipped: {', '.join(missing)} not found in {samples}. Name another with --samples.")
        sys.exit(0)


def conversations(workload: str, samples: Path, count: int) -> list[Conversation]:
    """`long` is Alpaca's rows, and `short` is BANKING77's behind one system prompt."""
    alpaca, banking, system = ((samples / name).read_text(encoding="utf-8") for name in _FILES)
    if workload == "long":
        turns = [
            {"user": f"{row['instruction']}\n{row['input']}".strip(), "assistant": row["output"]}
            for row in json.loads(alpaca)
        ]
    else:
        turns = [
            {"system": system.strip(), "user": row["text"], "assistant": row["category"]}
            for row in csv.DictReader(banking.splitlines())
        ]
    assert len(turns) >= count, f"{workload} has only {len(turns)} rows"
    return [[{"role": r, "content": c} for r, c in row.items()] for row in turns[:count]]


def recipe_keys(rows: list[Conversation], model: str) -> dict[str, Any]:
    return {
        "model": model,
        "data": [{"messages": each} for each in rows],
        "eval_data": "none",
        "epochs": 1,
        "max_length": MAX_LENGTH,
        "batch_size": ROWS_PER_UPDATE,
        "learning_rate": RATE,
        "lora": {"r": RANK, "alpha": 2 * RANK},
        "seed": SEED,
        "tracking": "none",
    }


def tokenized(rows: list[Conversation], tokenizer: Any) -> list[dict[str, list[int]]]:
    """For the baselines: the same labels as ftmagic's, in the order in which it trains."""
    from ftmagic.planning.updates import Schedule

    def ids_of(messages: Conversation, **options: bool) -> list[int]:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    result = []
    for update in Schedule(len(rows), ROWS_PER_UPDATE, SEED).epoch(0):
        for messages in map(rows.__getitem__, update):
            prompt, ids = ids_of(messages[:-1], add_generation_prompt=True), ids_of(messages)
            answer = range(len(prompt), len(ids) - ids[::-1].index(tokenizer.eos_token_id))
            labels = [each if index in answer else -100 for index, each in enumerate(ids)]
            result.append({"input_ids": ids[:MAX_LENGTH], "labels": labels[:MAX_LENGTH]})
    return result
