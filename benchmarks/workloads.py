"""The rows that the benchmarks train on, and the settings that every contestant shares."""

import csv
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = Path(__file__).parents[2] / "shared" / "data"
ROWS_PER_STEP, MAX_LENGTH, RANK, RATE, SEED = 8, 512, 16, 2e-4, 42
GROUP, COMPLETION_TOKENS = 4, 128
# The most by which a first loss may differ from ftmagic's, if both trained on the same.
SAME_WORK = 0.02

_FILES = ("formats/alpaca_en.json", "banking77/ten_train.csv", "banking77/ten_system.txt")

_QUERIES_IN_A_PROMPT = 12

Conversation = list[dict[str, str]]


def skip_without(samples: Path) -> None:
    if missing := [name for name in _FILES if not (samples / name).exists()]:
        print(f"Skipped: {', '.join(missing)} not found in {samples}. Name another with --samples.")
        sys.exit(0)


def conversations(workload: str, samples: Path, count: int) -> list[Conversation]:
    """`long` is Alpaca's rows, and `short` is BANKING77's behind one system prompt.

    In `pairs` a dozen of its queries make a prompt, and a last turn holds the worse answer.
    In `groups` each of Alpaca's prompts has its own answer and the next rows' as its completions.
    """
    alpaca, banking, system = ((samples / name).read_text(encoding="utf-8") for name in _FILES)
    if workload == "groups":
        long = conversations("long", samples, count // GROUP + GROUP)
        return [
            [long[n][0], *(each[1] | {"role": "sampled"} for each in long[n : n + GROUP])]
            for n in range(count // GROUP)
        ]
    if workload == "long":
        turns = [
            {"user": f"{row['instruction']}\n{row['input']}".strip(), "assistant": row["output"]}
            for row in json.loads(alpaca)
        ]
    elif workload == "pairs":
        turns = list(_pairs(list(csv.DictReader(banking.splitlines()))))
    else:
        turns = [
            {"system": system.strip(), "user": row["text"], "assistant": row["category"]}
            for row in csv.DictReader(banking.splitlines())
        ]
    assert len(turns) >= count, f"{workload} has only {len(turns)} rows"
    return [[{"role": r, "content": c} for r, c in row.items()] for row in turns[:count]]


def _pairs(rows: list[dict[str, str]]) -> Iterator[dict[str, str]]:
    rng, intents = random.Random(SEED), sorted({row["category"] for row in rows})
    for row in rng.sample(rows, len(rows)):
        queries = [*rng.sample(rows, _QUERIES_IN_A_PROMPT - 1), row]
        listed = "".join(f"- {each['text']}\n" for each in queries)
        yield {
            "user": f"{listed}What is the last of these about?",
            "assistant": row["category"],
            "rejected": rng.choice([each for each in intents if each != row["category"]]),
        }


def are_pairs(rows: list[Conversation]) -> bool:
    return rows[0][-1]["role"] == "rejected"


def are_groups(rows: list[Conversation]) -> bool:
    return rows[0][-1]["role"] == "sampled"


def short_words(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """A reward on which no group ties, so that no row's gradient can be spared."""
    return [-sum(ids) / len(ids) / 1000 for ids in completion_ids]


def recipe_keys(rows: list[Conversation], model: str) -> dict[str, Any]:
    if are_groups(rows):
        keys = recipe_keys([each[:1] for each in rows], model)
        fields = {"num_generations": GROUP, "max_completion_length": COMPLETION_TOKENS}
        keys |= {"method": "grpo", "rewards": [short_words], "trainer": keys["trainer"] | fields}
        return keys | {"ignore": ["completions-cut-off"]}
    data: list[dict[str, Any]] = [{"messages": each} for each in rows]
    if are_pairs(rows):
        roles = ("prompt", "chosen", "rejected")
        data = [{r: turn["content"] for r, turn in zip(roles, each, strict=True)} for each in rows]
    return {
        "method": "dpo" if are_pairs(rows) else "sft",
        "model": model,
        "data": data,
        "eval_data": "none",
        "epochs": 1,
        "max_length": MAX_LENGTH,
        "batch_size": ROWS_PER_STEP,
        "learning_rate": RATE,
        "trainer": {"warmup_steps": 0},
        "lora": {"r": RANK, "alpha": 2 * RANK},
        "seed": SEED,
        "tracking": "none",
    }


def tokenized(rows: list[Conversation], tokenizer: Any, most: int) -> list[dict[str, Any]]:
    """For the baselines: the same labels as ftmagic's, in the order in which it trains."""
    from ftmagic.engine.schedule import Schedule

    def ids_of(messages: Conversation, **options: bool) -> list[int]:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    def labelled(messages: Conversation) -> dict[str, list[int]]:
        prompt, ids = ids_of(messages[:-1], add_generation_prompt=True), ids_of(messages)
        answer = range(len(prompt), len(ids) - ids[::-1].index(tokenizer.eos_token_id))
        labels = [each if index in answer else -100 for index, each in enumerate(ids)]
        return {"input_ids": ids[:most], "labels": labels[:most]}

    def paired(messages: Conversation) -> dict[str, list[int]]:
        question, *answers = messages
        sides = (labelled([question, each | {"role": "assistant"}]) for each in answers)
        chosen, rejected = ([n for n in side["labels"] if n != -100] for side in sides)
        prompt = ids_of([question], add_generation_prompt=True)
        return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}

    if are_groups(rows):
        steps = Schedule(len(rows), ROWS_PER_STEP // GROUP, SEED).epoch(0)
        return [{"prompt": rows[row][:1]} for each in steps for row in each]
    order = (row for each in Schedule(len(rows), ROWS_PER_STEP, SEED).epoch(0) for row in each)
    return [(paired if are_pairs(rows) else labelled)(rows[row]) for row in order]
