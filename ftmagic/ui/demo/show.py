"""Train on the café task, and print the answers before and after, and the scores."""

import sys

from ftmagic.api.finetune import carry_out
from ftmagic.api.run import Run
from ftmagic.api.views.lines import LineView
from ftmagic.messages import shortened
from ftmagic.recipe.recipe import Recipe
from ftmagic.runs.held_model import held_model
from ftmagic.ui.demo.orders import SYSTEM, UNSEEN, training_rows

_RECIPE = """\
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: $orders
system: $system
epochs: 1
metrics: [exact_match, chrf]
"""
_ROWS = 270
_NEW_TOKENS = 20


def show_demo(output: str | None) -> None:
    print("Teaching a small model to turn a café order into a ticket. As a notebook cell:\n")
    print(f"%%finetune demo\n{_RECIPE}", flush=True)
    variables = {"orders": training_rows(_ROWS), "system": SYSTEM, "output": output}
    recipe = Recipe.from_yaml(f"{_RECIPE}output: $output", variables)
    view = LineView(True, sys.stdout, sys.stderr)
    run = carry_out(recipe, "train", "demo", view, fresh=True)
    assert isinstance(run, Run)

    print("\nAsking about orders that it has not seen…\n", flush=True)
    after = run.generate(UNSEEN.keys(), max_new_tokens=_NEW_TOKENS)
    with held_model(run._watch).model.disable_adapter():
        before = run.generate(UNSEEN.keys(), max_new_tokens=_NEW_TOKENS)
    for (said, ticket), old, new in zip(UNSEEN.items(), before, after, strict=True):
        verdict = "right" if new == ticket else f"wrong: {ticket}"
        print(f"{said}\n  before  {_one_line(old)}\n  after   {_one_line(new)}  ({verdict})\n")
    print(f"On the orders that were set aside:\n\n{run.scores!r}")


def _one_line(answer: str) -> str:
    return shortened(" ".join(answer.split()), 88)
