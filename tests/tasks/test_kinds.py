"""Which kind of task a table's answers give, and what follows from it."""

import json
import random

import pytest

import ftmagic
from tests.support.tasks import asked, task_of

rng = random.Random(0)
TAGS = [
    rng.sample(["joy", "fear", "love", "né", "card lost"], rng.randint(1, 3)) for _ in range(80)
]
PLACES = ["Paris, France", "Lyon, France", "Nice, France", "Rome, Italy", "Bari, Italy", "Oslo"]


@pytest.mark.parametrize(
    ("references", "kind"),
    [
        (["spam", "ham"] * 5, "label"),
        (["1", "2", "3"] * 4, "label"),
        (["0.0", "1.0"] * 6, "label"),
        (["0.5", "1.5"] * 6, "label"),
        (PLACES * 9, "label"),
        (["4.364", "2.0", "4.8"] * 4, "number"),
        ([str(37 * number) for number in range(20)], "number"),
        ([f"{number:05}" for number in range(20)], "text"),
        ([json.dumps(each) for each in TAGS], "tags"),
        ([json.dumps(each[:1]) for each in TAGS], "tags"),
        (["; ".join(sorted(each)) for each in TAGS], "tags"),
        ([json.dumps([number % 3, number % 4 + 3]) for number in range(24)], "json"),
        ([json.dumps(["O", "O", "B"][: number % 3 + 1]) for number in range(24)], "json"),
        ([json.dumps([f"name {number}"]) for number in range(24)], "json"),
        ([json.dumps({"a": number % 2, "b": number % 3}) for number in range(10)], "json"),
        ([f"answer {number}, or so" for number in range(10)], "text"),
        (["a long sentence " * 9] * 10, "text"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_the_kind_of_answers_is_told_from_the_training_rows(references, kind):
    assert task_of(asked(references)).kind == kind


@pytest.mark.parametrize(
    "write",
    [json.dumps, str, ", ".join, "|".join, lambda it: json.dumps(it, separators=(",", ":"))],
)
def test_tags_are_written_as_they_were_trained(write):
    task = task_of(asked(map(write, TAGS)))
    assert (task.labels, task.tags_a_row) == (sorted({*sum(TAGS, [])}), (1, 3))  # noqa: RUF017
    assert [task.tag_style.write(each) for each in TAGS] == list(map(write, TAGS))


def test_tags_that_are_ids_stay_numbers_and_a_later_stage_keeps_the_earlier_ones():
    first = task_of(asked(["[2]", "[2, 7]", "[]", "[7]"] * 3))
    assert (first.labels, first.tags_a_row) == ([2, 7], (0, 2))
    assert task_of(asked(["[9]"] * 4), first).labels == [2, 7, 9]


@pytest.mark.parametrize(
    ("counts", "keys", "metric", "positive", "weights"),
    [
        ({"no": 90, "yes": 10}, {}, "f1", "yes", {"yes": 4.5}),
        ({"no": 10, "yes": 90}, {}, "f1", "no", {"no": 4.5}),
        ({"no": 45, "yes": 55}, {}, "accuracy", "yes", {}),
        ({"No": 45, "Yes": 55}, {"positive": False}, "f1", "No", {}),
        ({"0.0": 45, "1.0": 55}, {"positive": 0}, "f1", "0.0", {}),
        ({"no": 90, "yes": 10}, {"ignore": ["labels-imbalanced"]}, "f1", "yes", {}),
        ({"a": 80, "b": 15, "c": 5}, {}, "macro_f1", None, {"b": 2, "c": 2}),
    ],
)
def test_a_rare_label_leads_the_scores_and_is_repeated(counts, keys, metric, positive, weights):
    task = task_of(asked(label for label, n in counts.items() for _ in range(n)), **keys)
    assert (next(iter(task.metrics)), task.positive, task.label_weights) == (
        metric,
        positive,
        weights,
    )


@pytest.mark.parametrize(
    ("references", "keys", "words"),
    [
        (["spam", "ham"] * 4, {"positive": "spma"}, "Did you mean `spam`"),
        ([*"abc"] * 4, {"positive": "a"}, "one of two labels"),
        (["1.5", "2 kg"], {"answers": "number"}, "one answer is `2 kg`"),
    ],
)
def test_keys_that_do_not_fit_the_answers_are_refused(references, keys, words):
    with pytest.raises(ftmagic.RecipeError, match=words):
        task_of(asked(references), **keys)
