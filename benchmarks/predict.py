"""How fast `predict` is on BANKING77, how it scales, and what the exports score when served.

Release 0.1 trains the run and is timed as the first rival, so this needs the repository's history.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import torch
from tables import print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftmagic
from ftmagic.export import ollama
from ftmagic.export.servers import started
from ftmagic.runs.held_model import held_model

ROOT = Path(__file__).parents[1]
RELEASE = "27417ec"
RELEASED = """
import json, sys, time, ftmagic
keys, prompts = json.load(sys.stdin)
run = ftmagic.train(ftmagic.Recipe(**keys), "router")
run.generate(prompts[:1])
began = time.monotonic()
answers = run.generate(prompts)
print("\\n" + json.dumps([str(run.path), time.monotonic() - began, answers]))
"""


def by_the_release(options: argparse.Namespace, prompts: list[str]) -> tuple[str, float, list[str]]:
    keys = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": str(options.banking77 / "ten_train.csv"),
        "eval_data": str(options.banking77 / "ten_test.csv"),
        "columns": {"prompt": "text", "completion": "category"},
        "system": (options.banking77 / "ten_system.txt").read_text().strip(),
        "trainer": {"warmup_steps": 0.1, "eval_steps": 10**6},
    }
    keys |= {"learning_rate": 1e-3, "precision": options.precision, "output": str(options.output)}
    with tempfile.TemporaryDirectory() as code:
        packed = subprocess.check_output(["git", "archive", RELEASE, "ftmagic"], cwd=options.git)
        subprocess.run(["tar", "x"], cwd=code, input=packed, check=True)
        said = subprocess.check_output(
            [sys.executable, "-P", "-c", RELEASED],
            input=json.dumps([keys, prompts]).encode(),
            env=os.environ | {"PYTHONPATH": code},
        )
    return json.loads(said.splitlines()[-1])


def timed(answer: Callable[[], list[str]]) -> tuple[float, list[str]]:
    began, answers = time.monotonic(), answer()
    return time.monotonic() - began, answers


def batched(run: ftmagic.Run, prompts: list[str], most: int = 64) -> tuple[float, list[str]]:
    """In the run's precision, 32 rows of like length at a time."""
    merged, dtype = run.export("merged", overwrite=True).path, held_model(run._watch).model.dtype
    model = AutoModelForCausalLM.from_pretrained(merged, dtype=dtype, use_kernels=False)
    tokenizer, answers = AutoTokenizer.from_pretrained(merged, padding_side="left"), {}

    def answer() -> list[str]:
        ordered = sorted(prompts, key=lambda each: len(tokenizer.encode(each)))
        for batch in (ordered[n : n + 32] for n in range(0, len(ordered), 32)):
            chats = [[{"role": "user", "content": each}] for each in batch]
            inputs = tokenizer.apply_chat_template(
                chats,
                add_generation_prompt=True,
                padding=True,
                return_tensors="pt",
                return_dict=True,
            )
            ids = model.generate(**inputs, max_new_tokens=most)[:, inputs["input_ids"].shape[1] :]
            answers.update(
                zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
            )
        return [answers[each] for each in prompts]

    return timed(answer)


def by_llama_server(run: ftmagic.Run, prompts: list[str]) -> tuple[float, list[str]]:
    """In 8 bits, with its prompt cache and four slots."""
    words = ["llama-server", "-m", run.export("gguf").path, "-c", 2048, "-np", 4]
    words += ["--threads", torch.get_num_threads(), "--host", "127.0.0.1", "--port"]
    with started("llama-server", lambda port: ([*words, port], {}), "/health") as server:

        def answer(prompt: str) -> str:
            order = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
            return server.ask("/v1/chat/completions", order)["choices"][0]["message"]["content"]

        with ThreadPoolExecutor(4) as pool:
            return timed(lambda: list(pool.map(answer, prompts)))


def speed(options: argparse.Namespace) -> None:
    every = pd.concat(pd.read_csv(options.banking77 / each) for each in ("test.csv", "train.csv"))
    trained = pd.read_csv(options.banking77 / "ten_train.csv")
    is_unseen = every.category.isin(trained.category) & ~every.text.isin(trained.text)
    table = every[is_unseen].drop_duplicates("text")[: options.rows]
    prompts = table.text.tolist()
    path, *released = by_the_release(options, prompts)
    run = ftmagic.open_run(path)
    run.generate(prompts[:1])
    results = {
        "`predict`": timed(lambda: run.predict(table).prediction.tolist()),
        "`predict(constrain=False)`": timed(lambda: run.predict(table, False).prediction.tolist()),
        "Release 0.1's `generate`": released,
        "`transformers.generate`, merged": batched(run, prompts),
    }
    if shutil.which("llama-server"):
        results["`llama-server`, in 8 bits"] = by_llama_server(run, prompts)
    ours, rows = results["`predict`"][0], []
    for name, (seconds, answers) in results.items():
        same = sum(map(str.__eq__, answers, released[1]))
        accuracy = f"{(table.category == answers).mean():.1%}"
        rows.append([name, f"{seconds:.0f}", f"{seconds / ours:.1f}", accuracy, f"{same:,}"])
    print_table([f"{len(table):,} rows", "Seconds", "Times", "Right", "As 0.1"], rows)


def served(options: argparse.Namespace) -> None:
    run = ftmagic.open_run(by_the_release(options, ["Hello"])[0])
    with ollama.own_ollama(options.output) as (server, _):
        os.environ["OLLAMA_HOST"] = server.url
        exports = [run.export("ollama", force=True), run.export("gguf")]
    with tempfile.TemporaryDirectory() as folder:
        exports.append(run.export("mlflow-chat", folder))
    if untried := [each for each in exports if not each.program]:
        sys.exit(repr(untried[0]))
    rows = [
        [
            f"`{e.program}`",
            f"{e.score:.0%}",
            f"{e.trained_score:.0%}",
            f"{e.same_tokens} of {e.prompts}",
        ]
        for e in exports
    ]
    print_table(["Program", "Accuracy there", "As trained", "Same tokens"], rows)


def scaling(options: argparse.Namespace) -> None:
    """With a tiny random model, beside which any memory that grows with the rows would show."""
    sys.path.append(str(ROOT))
    from tests.support.tiny import make_model, things

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        keys = {"model": make_model(Path(folder, "tiny")), "data": things(40, 0), "max_steps": 2}
        run = ftmagic.train(ftmagic.Recipe(**keys, output=folder, precision="fp32"))
        for count in (10 * options.rows, 100 * options.rows):
            source, peak, began = Path(folder, f"{count}.csv"), 0, time.monotonic()
            pd.DataFrame({"prompt": [f"{n:07} sky?" for n in range(count)]}).to_csv(source)
            words = ["-m", "ftmagic", "predict", run.path, source, "--to", f"{source}.csv"]
            process = psutil.Popen([sys.executable, *words])
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, process.memory_info().rss)
                time.sleep(0.05)
            assert len(pd.read_csv(f"{source}.csv").prediction.dropna()) == count
            rows.append([f"{count:,}", f"{time.monotonic() - began:.1f}", f"{peak / 2**20:.0f}"])
    print_table(["Rows", "Seconds", "Peak MiB"], rows)


def main() -> None:
    parts = {"speed": speed, "served": served, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path, help="a folder with train.csv, test.csv, ten_*")
    parser.add_argument("output", type=Path, help="keeps the run, for the next time")
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--git", type=Path, default=ROOT, help="the repository")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
