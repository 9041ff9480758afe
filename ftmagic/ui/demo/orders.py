"""A small task: turn what a café's customer says into the ticket that the bar needs.

The phrases are model-written, and rows are assembled from them by a seeded rule.
"""

import random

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


def training_rows(count: int) -> list[dict[str, str]]:
    rng = random.Random(0)
    tickets: dict[str, str] = {}
    while len(tickets) < count:
        drink, number = rng.choice(_DRINKS), rng.choice(list(_COUNTS))
        size, place = rng.choice(list(_SIZES)), rng.choice(list(_PLACES))
        order = f"{rng.choice(_COUNTS[number])} {rng.choice(_SIZES[size])} {drink}"
        said = rng.choice(_SENTENCES).format(
            order=order + "s" * (number > 1), place=rng.choice(_PLACES[place])
        )
        tickets[said[0].upper() + said[1:]] = f"{number} x {drink} | {size} | {place}"
    return [{"prompt": said, "completion": ticket} for said, ticket in tickets.items()]
