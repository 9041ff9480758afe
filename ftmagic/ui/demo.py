"""`ftmagic demo`: turning what a café's customer says into the ticket that the bar needs.

The phrases are model-written, and rows are assembled from them by a seeded rule.
"""

import random
import sys

from ftmagic.api.finetune import carry_out
from ftmagic.api.run import Run
from ftmagic.api.views.front_end import LineView
from ftmagic.messages import shortened
from ftmagic.recipe.recipe import Recipe
from ftmagic.runs.held_model import held_decoder

SYSTEM = "Write the ticket."

_DRINKS = ["latte", "mocha", "cappuccino", "espresso", "tea", "americano", "hot chocolate"]
_COUNTS = {1: ["a", "one"], 2: ["two", "a couple of"], 3: ["three"], 4: ["four"], 5: ["five"]}
_SIZES = {"S": ["small", "little"], "M": ["medium", "regular"], "L": ["large", "big"]}
_PLACES = {
    "here": ["for here", "to drink in", "at our table"],
    "to go": ["to go", "to take away", "for the road"],
}
_SENTENCES = [
    "Can I get {order} {place}?",
    "{order} {place}, please.",
    "I'd like {order} {place}.",
    "We'll have {order} {place}, thanks.",
    "Morning! {order} {place}.",
]

# Worded unlike any training row.
UNSEEN = {
    "Hi there, could you make me a big mocha for the road?": "1 x mocha | L | to go",
    "Three small lattes please, we're staying, so for here.": "3 x latte | S | here",
    "Just a couple of regular teas to take away, cheers!": "2 x tea | M | to go",
    "My team wants five large americanos to go.": "5 x americano | L | to go",
    "One little hot chocolate to drink in, if that's all right.": "1 x hot chocolate | S | here",
    "Make it four medium cappuccinos at our table.": "4 x cappuccino | M | here",
}

_RECIPE = """\
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: $orders
system: $system
epochs: 1
metrics: [exact_match, chrf]
"""
_ROWS = 270
_NEW_TOKENS = 20


def training_rows(count: int) -> list[dict[str, str]]:
    rng = random.Random(0)
    tickets: dict[str, str] = {}
    while len(tickets) < count:
        drink, number = rng.choice(_DRINKS), rng.choice(list(_COUNTS))
        size, place = rng.choice(list(_SIZES)), rng.choice(list(_PLACES))
        order = f"{rng.choice(_COUNTS[number])} {rng.choice(_SIZES[size])} {drink}"
        said = rng.choice(_SENTENCES).format(
            order=order + ("s" if number > 1 else ""), place=rng.choice(_PLACES[place])
        )
        tickets[said[0].upper() + said[1:]] = f"{number} x {drink} | {size} | {place}"
    return [{"prompt": said, "completion": ticket} for said, ticket in tickets.items()]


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
    with held_decoder(run._watch, "The demo").model.disable_adapter():
        before = run.generate(UNSEEN.keys(), max_new_tokens=_NEW_TOKENS)
    for (said, ticket), old, new in zip(UNSEEN.items(), before, after, strict=True):
        verdict = "right" if new == ticket else f"wrong: {ticket}"
        print(f"{said}\n  before  {_one_line(old)}\n  after   {_one_line(new)}  ({verdict})\n")
    print(f"On the orders that were set aside:\n\n{run.scores!r}")


def _one_line(answer: str) -> str:
    return shortened(" ".join(answer.split()), 88)
