"""Extracting the weather slots: `model: auto`, a decoder's constraint, and a decoder's speed."""

import argparse
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from predict import batched, timed
from tables import attempted, print_row, start_table

import ftmagic
from ftmagic.export.servers import started
from ftmagic.serving.samplers import ByGrammar
from ftmagic.serving.schemas import parsed
from ftmagic.tasks.parts import PartScore, scores_by_part

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def trained(options: argparse.Namespace, **keys: object) -> ftmagic.Run:
    data = options.tasks / "weather_slots_train.csv"
    columns = {"prompt": "text", "completion": [*pd.read_csv(data).columns[1:]]}
    recipe = ftmagic.Recipe(data=data, columns=columns, output=options.output, **keys)
    return ftmagic.train(recipe, "w")


def figures(test: pd.DataFrame, answers: list[str]) -> list[str]:
    """F1 of the filled slots, and the values that are not in their text."""
    due = test.drop(columns="text").to_json(orient="records", lines=True).splitlines()
    parts = scores_by_part(zip(answers, due, strict=True), "json", "").values()
    total = PartScore(*map(sum, zip(*((it.hits, it.given, it.due) for it in parts), strict=True)))
    records = [it if isinstance(it := parsed(each), dict) else {} for each in answers]
    pairs = zip(records, test.text, strict=True)
    invented = sum(str(it) not in text for own, text in pairs for it in own.values() if it)
    return [f"{100 * total.f1:.1f}", str(invented)]


def auto(options: argparse.Namespace, test: pd.DataFrame) -> None:
    start_table(["Seed", "Winner", "F1", "Invented", "Seconds of the cell"])
    for seed in range(3):
        began = time.monotonic()
        if run := attempted("auto", partial(trained, options, seed=seed)):
            seconds, answers = time.monotonic() - began, run.predict(test).prediction.tolist()
            print_row([str(seed), str(run.recipe.model), *figures(test, answers), f"{seconds:.0f}"])


def by_llama_server(run: ftmagic.Run, prompts: list[str]) -> tuple[float, list[str]]:
    """In 8 bits, with its prompt cache, four slots and the run's schema."""
    words = ["llama-server", "-m", run.export("gguf", overwrite=True).path, "-c", 2048, "-np", 4]
    words += ["--threads", torch.get_num_threads(), "--host", "127.0.0.1", "--port"]
    with started("llama-server", lambda port: ([*words, port], {}), "/health") as server:

        def answer(prompt: str) -> str:
            order = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
            order |= {"json_schema": run.task.schema, "max_tokens": 150}
            return server.ask("/v1/chat/completions", order)["choices"][0]["message"]["content"]

        with ThreadPoolExecutor(4) as pool:
            return timed(lambda: list(pool.map(answer, prompts)))


def decoder(options: argparse.Namespace, test: pd.DataFrame) -> None:
    run, prompts = attempted("decoder", partial(trained, options, model=DECODER)), [*test.text]
    assert run

    def predicted(**how: object) -> tuple[float, list[str]]:
        return timed(lambda: run.predict(prompts, **how).prediction.tolist())

    def without_drafts() -> tuple[float, list[str]]:
        with mock.patch.object(ByGrammar, "draft", return_value=[]):
            return predicted()

    ways: dict[str, Callable[[], tuple[float, list[str]]]] = {
        "`predict`": predicted,
        "`predict`, without reading ahead": without_drafts,
        "`predict`, held to the schema alone": partial(predicted, schema=dict(run.task.schema)),
        "`transformers.generate`, merged": partial(batched, run, prompts, 150),
    }
    if shutil.which("llama-server"):
        ways["`llama-server`, with the schema"] = partial(by_llama_server, run, prompts)
    attempted("loading", lambda: run.predict(prompts[:1]))
    start_table(["Way", "F1", "Invented", "Seconds"])
    for name, way in ways.items():
        if result := attempted(name, way):
            print_row([name, *figures(test, result[1]), f"{result[0]:.1f}"])


def main() -> None:
    parts = {"auto": auto, "decoder": decoder}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="a folder with `weather_slots_*.csv`")
    parser.add_argument("output", type=Path, help="for the runs, which a second call finds again")
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options, pd.read_csv(options.tasks / "weather_slots_test.csv"))


if __name__ == "__main__":
    main()
