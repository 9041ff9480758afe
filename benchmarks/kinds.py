"""The closing scores of runs on four public tables: tags, numbers, a rare label and JSON."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import ftmagic

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TABLES = {
    "emotions": ("emotions_train.jsonl", "text", "emotions"),
    "similarity": ("similarity_train.csv", ["first", "second"], "similarity"),
    "products": ("products_train.csv", ["abt", "buy"], "same"),
    "weather": ("weather_slots_train.csv", "text", None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="a folder with the tables")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=[*TABLES])
    parser.add_argument("--max-steps", type=int, help="in place of the default epochs")
    options = parser.parse_args()
    for name in options.tables:
        file, prompt, answer = TABLES[name]
        data = options.tasks / file
        columns = {"prompt": prompt, "completion": answer or [*pd.read_csv(data).columns[1:]]}
        with tempfile.TemporaryDirectory() as output:
            keys = {"columns": columns, "max_steps": options.max_steps, "output": output}
            print(ftmagic.train(ftmagic.Recipe(model=MODEL, data=data, **keys), name).scores)


if __name__ == "__main__":
    main()
