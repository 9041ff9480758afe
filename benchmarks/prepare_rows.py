"""How the time and memory of preparing rows grow with their number.

    python benchmarks/prepare_rows.py [--rows 100000 1000000] [--repeats 1]

Runs `ftmagic plan` on short JSONL rows. The time is that of reading and tokenizing, told from
the progress lines, so that the fixed cost of starting does not flatter the ratio.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_recipe(folder: Path, rows: int) -> Path:
    data, recipe = folder / f"{rows}.jsonl", folder / f"{rows}.yaml"
    with data.open("w") as file:
        for number in range(rows):
            row = {"prompt": f"Where is order {number:07d}?", "completion": f"Bay {number % 97}."}
            print(json.dumps(row), file=file)
    recipe.write_text(f"model: {MODEL}\ndata: {data}\n")
    return recipe


def watch_memory(process: subprocess.Popen[str], peaks: dict[str, float]) -> None:
    while process.poll() is None:
        with suppress(psutil.Error):
            reader = psutil.Process(process.pid)
            for side, group in (("kernel", [reader]), ("worker", reader.children())):
                now = sum(each.memory_info().rss for each in group) / 2**20
                peaks[f"{side} MiB"] = max(peaks[f"{side} MiB"], now)
        time.sleep(0.05)


def measure(recipe: Path, rows: int) -> dict[str, float]:
    command = [sys.executable, "-m", "ftmagic", "plan", str(recipe), "--json"]
    peaks = {"kernel MiB": 0.0, "worker MiB": 0.0}
    first_seen: dict[str, float] = {}
    progress_lines = 0
    with tempfile.TemporaryFile() as report:
        process = subprocess.Popen(command, stdout=report, stderr=subprocess.PIPE, text=True)
        watcher = threading.Thread(target=watch_memory, args=(process, peaks))
        watcher.start()
        for line in process.stderr:
            progress_lines += line.startswith("CHECKING")
            for sign in ("Reading the data", "Starting", "Tokenizing", "PLANNED"):
                if sign in line:
                    first_seen.setdefault(sign, time.monotonic())
        watcher.join()
        report.seek(0)
        data = json.load(report)["data"]
    assert data["rows"] + data["eval_rows"] == rows, data
    reading = first_seen["Starting"] - first_seen["Reading the data"]
    tokenizing = first_seen["PLANNED"] - first_seen["Tokenizing"]
    return {"seconds": reading + tokenizing, **peaks, "progress lines": progress_lines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    runs = {rows: [] for rows in arguments.rows}
    with tempfile.TemporaryDirectory() as folder:
        recipes = {rows: write_recipe(Path(folder), rows) for rows in runs}
        for _ in range(arguments.repeats):
            for rows, recipe in recipes.items():
                runs[rows].append(measure(recipe, rows))
    few, many = runs
    print(f"{'rows':<16}{few:>12,}{many:>12,}{'ratio':>8}")
    for name in runs[few][0]:
        small, large = (statistics.median(run[name] for run in runs[rows]) for rows in runs)
        print(f"{name:<16}{small:>12.1f}{large:>12.1f}{large / small:>8.2f}")


if __name__ == "__main__":
    main()
