"""What a user does first, timed: the default recipe is trained, scored, used and exported."""

import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
from synthetic import save_model
from tables import attempted, print_row, start_table

import ftmagic

TARGET_SECONDS = 180
_ROWS, _STEPS, _LABELS = 300, 20, 4


def _rows(count: int, seed: int) -> list[dict[str, str]]:
    """The label is the prompt's last word."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        words = [*rng.choices(range(10, 500), k=rng.randint(5, 30)), rng.randrange(_LABELS)]
        rows.append({"prompt": " ".join(f"w{n}" for n in words), "completion": f"w{words[-1]}"})
    return rows


def walk(shape: str, scratch: Path) -> None:
    """In a real worker, from weights in 16 bits, as a download would be."""
    began, model = time.monotonic(), save_model(shape, scratch, torch.bfloat16, in_nf4=False)
    keys = {"max_steps": _STEPS, "output": str(scratch / "runs"), "tracking": "none"}
    runs: list[ftmagic.Run] = []

    def train() -> str:
        runs.append(ftmagic.train(ftmagic.Recipe(model=model, data=_rows(_ROWS, 0), **keys)))
        settings, losses = runs[0].report.settings, runs[0].history.loss
        seen = f"{settings['precision'].observed}, fast path {settings['fast_path'].observed}"
        told = [each for each in runs[0].report.findings if each.level in ("fixed", "warning")]
        return " ".join([f"{seen}, loss {losses.iloc[0]:.2f} to {losses.iloc[-1]:.2f}.", *(
            f"{each.message} {each.evidence}" for each in told
        )])  # fmt: skip

    def score() -> str:
        return f"accuracy {runs[0].scores.to_dict()['tuned']['accuracy']['value']:.0%}"

    def predict() -> str:
        answers = runs[0].predict(_rows(100, 1)).prediction
        assert answers.notna().all(), "some predictions are null"
        return f"{len(answers)} rows"

    def export() -> str:
        merged = runs[0].export("merged", scratch / f"{shape}-merged")
        return f"{merged.same_answers} of {merged.prompts} answers as trained"

    def timed(step: Callable[[], str]) -> None:
        start = time.monotonic()
        if outcome := attempted(step.__name__, step):
            print_row([step.__name__, f"{time.monotonic() - start:.0f}", outcome])

    start_table([shape, "Seconds", "Outcome"])
    timed(train)
    for step in (score, predict, export) if runs else ():
        timed(step)
    total = f"{time.monotonic() - began:.0f}"
    print_row(["all", total, f"with writing the model; the target is {TARGET_SECONDS}"])
