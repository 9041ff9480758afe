"""Small tasks of four kinds for the study of the defaults, each as recipe keys and unseen rows.

`intents` is from BANKING77. The others are assembled from model-written phrases by a seeded rule,
and their unseen rows also have names and values that no training row has.
"""

import csv
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftmagic.ui.demo import training_rows

Rows = list[dict[str, str]]
Task = tuple[dict[str, Any], Rows]

UNSEEN = 96
_NAMES = (
    "Okafor Lindqvist Tanaka Moreau Patel Kowalski Haddad Nguyen Rossi Murphy Silva Weber "
    "Ivanov Cohen Yilmaz Dlamini Larsen Garcia Kim Novak Ahmed Brandt Costa Singh"
)
_ORDERS = training_rows(1000)
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_NUMBERS = "two three four five six seven eight nine"
_TABLES = "orders users flights books cars loans shops films rooms games farms ships"
_COLUMNS = "price age weight rating size year height cost speed score depth stock"


def _pool(words: str, is_unseen: bool) -> list[str]:
    """Training sees two in three."""
    return [word for n, word in enumerate(words.split()) if is_unseen or n % 3]


def _booking(rng: random.Random, is_unseen: bool) -> dict[str, str]:
    name, day = rng.choice(_pool(_NAMES, is_unseen)), rng.choice(_DAYS.split())
    guests, hour = rng.randint(2, 9), rng.randint(1, 9)
    party = rng.choice([str(guests), _NUMBERS.split()[guests - 2]])
    said = rng.choice(
        [
            f"Table for {party} on {day} at {hour}pm, under {name}.",
            f"{name} here. {day}, {hour} pm, {party} of us?",
            f"Is {hour}pm free on {day}? It's {name}, party of {party}.",
            f"We are {party}. Put {name} down for {hour}pm {day}.",
        ]
    )
    record = {"name": name, "guests": guests, "day": day[:3].lower(), "hour": hour + 12}
    return {"prompt": said, "completion": json.dumps(record)}


def _query(rng: random.Random, is_unseen: bool) -> dict[str, str]:
    table, column = (rng.choice(_pool(words, is_unseen)) for words in (_TABLES, _COLUMNS))
    n, (word, sign) = (
        rng.randint(2, 9),
        rng.choice([("above", ">"), ("under", "<"), ("at least", ">="), ("at most", "<=")]),
    )
    end, order = rng.choice([("highest", "DESC"), ("lowest", "ASC")])
    total, function = rng.choice([("average", "AVG"), ("total", "SUM"), ("greatest", "MAX")])
    where = f"FROM {table} WHERE {column} {sign} {n}"
    said, query = rng.choice(
        [
            (f"How many {table} have {column} {word} {n}?", f"SELECT COUNT(*) {where}"),
            (f"Name the {table} with {column} {word} {n}.", f"SELECT name {where}"),
            (f"Drop {table} whose {column} is {word} {n}.", f"DELETE {where}"),
            (f"The {total} {column} of {table}?", f"SELECT {function}({column}) FROM {table}"),
            (
                f"Show {n} {table} with the {end} {column}.",
                f"SELECT * FROM {table} ORDER BY {column} {order} LIMIT {n}",
            ),
        ]
    )
    return {"prompt": said, "completion": query}


def _size(rng: random.Random, is_unseen: bool) -> dict[str, str]:
    """One word decides a label that means nothing to the base, so the loss first stands still."""
    order = rng.choice(_ORDERS)
    return order | {"completion": order["completion"].split(" | ")[1]}


def _pair(rng: random.Random, is_unseen: bool) -> dict[str, str]:
    """The better answer names the one who was asked about, and the worse one the other."""
    first, second = rng.sample(_pool(_NAMES, is_unseen), 2)
    verb, doer, other = rng.choice(
        [("beat", "won", "lost"), ("paid", "spent", "earned"), ("taught", "explained", "learnt")]
    )
    said = rng.choice([f"{first} {verb} {second}.", f"{second} was {verb} by {first}."])
    asked, chosen, rejected = rng.choice([(doer, first, second), (other, second, first)])
    said = said.replace("was beat", "was beaten")
    return {"prompt": f"{said} Who {asked}?", "chosen": chosen, "rejected": rejected}


def _assembled(make: Callable[[random.Random, bool], dict[str, str]], rows: int) -> Task:
    rng, made = random.Random(0), {}
    while len(made) < rows + UNSEEN:
        row = make(rng, len(made) >= rows)
        made.setdefault(row["prompt"], row)
    every = list(made.values())
    return {"data": every[:rows]}, every[rows:]


def _intents(folder: Path, rows: int) -> Task:
    """Eight intents that are none of the README's ten."""

    def read(name: str) -> Rows:
        with (folder / name).open(newline="", encoding="utf-8") as file:
            return [
                {"prompt": text, "completion": label} for text, label in [*csv.reader(file)][1:]
            ]

    rng, taken = random.Random(0), {row["completion"] for row in read("ten_train.csv")}
    training, test = read("train.csv"), read("test.csv")
    labels = rng.sample(sorted({row["completion"] for row in training} - taken), 8)

    def some(among: Rows, count: int) -> Rows:
        of_each = ([row for row in among if row["completion"] == label] for label in labels)
        return [row for each in of_each for row in rng.sample(each, count // len(labels))]

    return {"data": some(training, rows)}, some(test, 2 * UNSEEN)


def task_named(name: str, banking77: Path, rows: int) -> Task:
    if name == "intents":
        return _intents(banking77, rows)
    makers = {"bookings": _booking, "sql": _query, "sizes": _size, "pairs": _pair}
    keys, unseen = _assembled(makers[name], rows)
    return keys | ({"method": "dpo"} if name == "pairs" else {}), unseen
