"""Each metric against scikit-learn's, SciPy's or sacrebleu's, on the same answers."""

import json
import random

import pytest
import sacrebleu
from scipy import stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.turns import message
from ftmagic.tasks.metrics import METRICS
from tests.support.tasks import scored, shown, task_of

seeds = pytest.mark.parametrize("seed", range(4))


@seeds
def test_labels(seed):
    rng = random.Random(seed)
    references = rng.choices("abcde", [9, 5, 2, 1, 1], k=rng.randint(30, 80))
    answers = [each if rng.random() < 0.6 else rng.choice(references) for each in references]
    accuracy = scored("accuracy", answers, references)
    assert accuracy.value == pytest.approx(metrics.accuracy_score(references, answers))
    right = stats.binomtest(round(accuracy.value * len(answers)), len(answers))
    assert (accuracy.low, accuracy.high) == pytest.approx(right.proportion_ci(0.95, "wilson"))
    f1 = metrics.f1_score(references, answers, average="macro")
    assert scored("macro_f1", answers, references).value == pytest.approx(f1)
    table = shown(references, tuned=answers, base=references).by_label
    theirs = metrics.precision_recall_fscore_support(references, answers, zero_division=0)
    for name, column in zip(("precision", "recall", "f1", "rows"), theirs, strict=True):
        assert table[name].tolist() == pytest.approx(column)


@seeds
def test_a_rare_label(seed):
    rng = random.Random(seed)
    truth = [rng.random() < 0.15 for _ in range(120)]
    chances = [round(min(0.3 * each + 0.7 * rng.random(), 1) * 16) / 16 for each in truth]
    given, words = [each > 0.5 for each in chances], ("no", "yes")
    answers = [Prediction(words[each > 0.5], max(each, 1 - each)) for each in chances]
    for name, value in {
        "precision": metrics.precision_score(truth, given),
        "recall": metrics.recall_score(truth, given),
        "f1": metrics.f1_score(truth, given),
        "average_precision": metrics.average_precision_score(truth, chances),
    }.items():
        assert scored(name, answers, [words[it] for it in truth]).value == pytest.approx(value)


@seeds
@pytest.mark.parametrize("write", [json.dumps, str, "|".join])
def test_tags_in_any_order(seed, write):
    rng = random.Random(seed)
    references = [rng.sample("abcdef", rng.randint(1, 3)) for _ in range(60)]
    answers = [it[::-1] if rng.random() < 0.5 else rng.sample("abcdef", 2) for it in references]
    binarizer = MultiLabelBinarizer().fit(references)
    due, given = binarizer.transform(references), binarizer.transform(answers)
    for name, value in {
        "micro_f1": metrics.f1_score(due, given, average="micro"),
        "macro_f1": metrics.f1_score(due, given, average="macro"),
        "exact_match": metrics.accuracy_score(due, given),
    }.items():
        ours = scored(name, list(map(write, answers)), list(map(write, references)))
        assert ours.value == pytest.approx(value)


@seeds
@pytest.mark.parametrize("offset", [0, 10**9])
def test_numbers(seed, offset):
    rng = random.Random(seed)
    due = [round(offset + rng.uniform(-5, 5), 2) for _ in range(50)]
    given = [round(each + rng.gauss(0, 2), 2) for each in due]
    for name, value in {
        "mae": metrics.mean_absolute_error(due, given),
        "rmse": metrics.root_mean_squared_error(due, given),
        "pearson": stats.pearsonr(due, given).statistic,
    }.items():
        score = scored(name, list(map(str, given)), list(map(str, due)))
        assert score.low < score.value == pytest.approx(value)
        assert score.value < score.high


@seeds
def test_text(seed):
    rng, words = random.Random(seed), ["the", "card", "arrived", "漢字", "late", ""]
    texts, others = ([" ".join(rng.choices(words, k=7)) for _ in range(30)] for _ in "ab")
    chrf = scored("chrf", texts, others)
    assert chrf.value == pytest.approx(sacrebleu.corpus_chrf(texts, [others]).score)
    assert chrf.low < chrf.value < chrf.high


def test_json_is_scored_by_its_values_and_not_by_its_spelling():
    reference = '{"total": 4, "tags": ["a"], "shop": {"name": "A", "open": true}, "note": null}'
    answers = [
        '{"note":null,"shop":{"open":true,"name":"A"},"tags":["a"],"total":4.0}',
        '{"total": 4, "tags": ["a"], "shop": {"name": "A", "open": 1}}',
        "```json\n" + reference + "\n```",
        '{"total": NaN}',
        "[" * 100_000,
    ]
    names = ("json_valid", "exact_match", "field_accuracy", "field_f1")
    values = [scored(name, answers, [reference] * 5).value for name in names]
    assert values == pytest.approx([2 / 5, 1 / 5, 8 / 25, 2 * 7 / (8 + 20)])


def test_null_against_null_earns_nothing():
    empty = dict.fromkeys("abcdefg")
    references = [json.dumps(empty | {"abc"[n % 3]: f"v{n}"}) for n in range(90)]
    evaluation = shown(references, tuned=[json.dumps(empty)] * 90, base=["{}"] * 90)
    assert evaluation.to_dict()["metric"] == "field_f1"
    assert evaluation.scores.tuned[["field_f1", "field_accuracy"]].tolist() == [0, 6 / 7]
    assert evaluation.to_dict()["summary"].startswith("Tuning did not help")
    assert evaluation.by_field.rows.to_dict() == {"a": 30, "b": 30, "c": 30}


ARGUMENTS = '{"q": "weather in Paris", "n": 2}'
CALL = f'{{"name": "search", "arguments": {ARGUMENTS}}}'
PARAMETERS = "<function=search><parameter=q>\nweather in Paris\n</parameter><parameter=n>\n{}\n"
GLM = "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"


@pytest.mark.parametrize(
    ("answer", "tool", "arguments"),
    [
        (f"<tool_call>{CALL}</tool_call>", 1, 1),
        (f"I will look up the weather. [TOOL_CALLS] [{CALL}]", 1, 1),
        (f"[TOOL_CALLS]search[ARGS]{ARGUMENTS}", 1, 1),
        (f"to=functions.search<|channel|>commentary json<|message|>{ARGUMENTS}", 1, 1),
        (f"<|tool_call_begin|>functions.search:0<|tool_call_argument_begin|>{ARGUMENTS}", 1, 1),
        (f"function<\uff5ctool▁sep\uff5c>search\n```json\n{ARGUMENTS}\n```", 1, 1),
        (f"<function=search>{ARGUMENTS}</function>", 1, 1),
        (json.dumps({"function": {"name": "search", "arguments": ARGUMENTS}}), 1, 1),
        ('search(q="weather in Paris", n=2)', 1, 1),
        ('<|tool_call_start|>[search(n=2.0, q="weather in Paris")]<|tool_call_end|>', 1, 1),
        ("<start_function_call>call:search{n:2,q:<escape>weather in Paris<escape>}", 1, 1),
        (f"<tool_call>search\n{GLM.format('q', 'weather in Paris')}{GLM.format('n', 2)}", 1, 1),
        (PARAMETERS.format(2), 1, 1),
        (PARAMETERS.format(25), 1, 0),
        (CALL.replace('"n": 2', '"n": "2"'), 1, 0),
        (CALL.replace('"n": 2', '"n": 2, "more": 1'), 1, 0),
        (CALL.replace("search", "weather"), 0, 0),
        (CALL * 2, 0, 0),
        ("I cannot search.", 0, 0),
        (f"I cannot search {ARGUMENTS}", 0, 0),
        ("search", 0, 0),
        ("(" * 100_000, 0, 0),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_call_is_parsed_however_the_template_writes_it(answer, tool, arguments):
    assert judged(answer, {"name": "search", "arguments": json.loads(ARGUMENTS)}) == [
        tool,
        arguments,
    ]


def judged(answer, *calls):
    tools = [{"function": {"name": name}} for name in ("search", "weather")]
    task = task_of(examples := [Example([message("user", "?")], "", tools, calls)])
    names = ("right_tool", "right_arguments")
    return [METRICS[name].count(task, [Prediction(answer)], examples)[0, 0] for name in names]


def test_each_call_must_have_its_own_arguments():
    due = {"name": "search", "arguments": {"q": "a"}}, {"name": "weather", "arguments": {"q": "b"}}
    assert judged('[weather(q="b"), search(q="a")]', *due) == [1, 1]
    assert judged('[weather(q="a"), search(q="b")]', *due) == [1, 0]
    assert judged("I could search for the weather.") == [1, 1]


def test_no_text_makes_the_parser_fail():
    rng = random.Random(0)
    pieces = [CALL, ARGUMENTS, PARAMETERS, GLM, "search(", *'{}[]()"=,\n\0', "call:a{", "x=b'a'"]
    call = {"name": "search", "arguments": json.loads(ARGUMENTS)}
    for _ in range(500):
        parts = (each[: rng.randrange(1, 90)] for each in rng.choices(pieces, k=rng.randint(1, 6)))
        tool, arguments = judged("".join(parts), call)
        assert tool >= arguments
