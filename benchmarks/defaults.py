"""The study behind the default learning rate, warm-up, schedule and epochs.

Each run is scored on unseen rows, with its last weights. Scores are added to a file as they come,
so the study goes on where it was stopped, and several processes can share it with `--tasks`.
`make docs` turns that file into the table in docs/defaults.md.
"""

import argparse
import contextlib
import io
import json
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from in_process import work_here
from tasks import Rows, task_named
from transformers import AutoConfig

import ftmagic
from ftmagic.methods import METHODS
from ftmagic.preflight.planning.decide import total_steps
from ftmagic.runs.held_model import held_model
from ftmagic.runs.worker import flow
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.tasks.metrics import METRICS

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
TASKS = {
    "intents": "accuracy",
    "sizes": "accuracy",
    "bookings": "field_accuracy",
    "sql": "chrf",
    "pairs": "accuracy",
}
ROWS = {"135M": 96, "360M": 48}
USUAL = {"factor": 1, "epochs": "auto", "warmup_steps": 0.1, "lr_scheduler_type": "linear"}
VARIANTS: dict[str, dict[str, Any]] = {
    "Usual": {},
    "A third": {"factor": 1 / 3},
    "Half the rate": {"factor": 1 / 2},
    "Two thirds": {"factor": 2 / 3},
    "1.5 times": {"factor": 1.5},
    "Twice": {"factor": 2},
    "3 times": {"factor": 3},
    "No warm-up": {"warmup_steps": 0},
    "Cosine": {"lr_scheduler_type": "cosine"},
    "Three epochs": {"epochs": 3},
}


def score(size: str, task: str, variant: str, seed: int, banking77: Path) -> float:
    keys, unseen = task_named(task, banking77, ROWS["135M" if task == "pairs" else size])
    fields, method = USUAL | VARIANTS[variant], METHODS[keys.get("method", "sft")]()
    width = AutoConfig.from_pretrained(MODELS[size]).hidden_size
    factor, keys = fields.pop("factor"), keys | {"epochs": fields.pop("epochs")}
    steps = total_steps(ftmagic.Recipe(model=MODELS[size], **keys), len(keys["data"]))
    keys |= {"learning_rate": method.usual_rate(width, steps) * factor}
    keys |= {"eval_data": "none", "trainer": fields}
    if not method.is_supervised:
        fields |= {"eval_on_start": False, "eval_steps": 10**6}
        keys |= {"eval_data": unseen}
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        # Unquantized, since on a CPU unpacking the weights would take much of each small step.
        keys |= {"keep": "last", "metrics": "none"}
        alike = {"quantization": "none", "output": output}
        run = ftmagic.train(ftmagic.Recipe(model=MODELS[size], seed=seed, **keys, **alike))
        if not method.is_supervised:
            return 100 * float(run.history[f"eval_{TASKS[task]}"].iloc[-1])
        return score_alone(run, task, unseen)


def score_alone(run: ftmagic.Run, task: str, unseen: Rows) -> float:
    """The score of free answers, without the base's, which take the longest."""
    model = held_model(run._watch)
    model.limits.rows, most = 96, model.data.longest_answer + 4
    answers = model.generate([row["prompt"] for row in unseen], most)
    metric = METRICS[TASKS[task]]
    examples = [Example(row["prompt"], row["completion"]) for row in unseen]
    counts = metric.count(run.task, list(map(Prediction, answers)), examples)
    return metric.of(counts) * (100 if metric.scale.is_share else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path, help="a folder with train.csv, test.csv, ten_*.csv")
    parser.add_argument("--sizes", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    parser.add_argument("--seeds", nargs="*", type=int, default=[1, 2, 3])
    parser.add_argument("--to", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    options = parser.parse_args()
    work_here()
    # The trial steps change no weight, and would take a sixth of the time.
    flow.verify_plan = lambda job, planner, trainer, *_: trainer.follow(trainer.plan)
    options.to.touch()
    for seed, *cell in product(options.seeds, options.sizes, options.tasks, options.variants):
        scored = (json.loads(each)[:-1] for each in options.to.read_text().splitlines())
        if [*cell, seed] not in scored:
            line = json.dumps([*cell, seed, score(*cell, seed, options.banking77)])
            with options.to.open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
