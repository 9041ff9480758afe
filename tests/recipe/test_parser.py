import random
from pathlib import Path

import pytest
import yaml

from ftmagic import Recipe, RecipeError
from ftmagic.recipe.mistakes import key_of
from ftmagic.recipe.recipe import join_keys, split_keys

ROWS = [{"prompt": "a", "completion": "b"}]
HEAD = "model: owner/name\ndata: $rows\n"


def read(text, **variables):
    return Recipe.from_yaml(HEAD + text, {"rows": ROWS, **variables})


def mistakes(text, **variables):
    with pytest.raises(RecipeError) as caught:
        Recipe.from_yaml(text, {"rows": ROWS, **variables})
    return caught.value.findings


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("learning_rate: 2e-4", 0.0002),
        ("max_steps: 1e3", 1000),
        ("max_length: 2_048", 2048),
        ("checkpointing: on", "on"),
        ("checkpointing: Off", "off"),
        ("checkpointing: true", "on"),
        ("checkpointing: [0, 2]", (0, 2)),
        ("quantization: 4-bit", "4bit"),
        ("quantization: off", "none"),
        ("precision: BFloat16", "bf16"),
        ("trust_remote_code: yes", True),
        ("eval_data: 10%", 0.1),
        ("eval_data: 0.2", 0.2),
        ("eval_data: 5", 5),
        ("eval_data: None", "none"),
        ("revision: 0123", "0123"),
        ("revision: 12e3456", "12e3456"),
        ("system: no", "no"),
        ("system: It costs $5, or $price {{ x }}", "It costs $5, or $price {{ x }}"),
        ("system: '$rows'", "$rows"),
        ("system: |\n  one: two\n  # three\n", "one: two\n# three\n"),
        ("ignore: duplicate-rows", ("duplicate-rows",)),
        ("trainer: {a: 1e-2, b: off, c: '5', d: [1]}", {"a": 0.01, "b": False, "c": "5", "d": [1]}),
    ],
)
def test_values_are_read_as_people_mean_them(line, value):
    assert getattr(read(line), line.partition(":")[0]) == value


def test_a_column_named_like_a_switch_or_a_number_stays_text():
    columns = read("columns: {prompt: no, completion: 007}").columns
    assert columns.by_role() == {"prompt": "no", "completion": "007"}


def test_variables_arrive_as_the_objects_they_are():
    recipe = read("system: $prompt\nlora: {r: $rank}", prompt="Be brief.", rank=4)
    assert recipe.data[0].source is ROWS
    assert (recipe.data[0].label, recipe.system, recipe.lora.r) == ("$rows", "Be brief.", 4)


def test_every_mistake_is_reported_at_once_with_its_line():
    Path("tickets.csv").touch()
    found = mistakes(
        "modle: owner/name\n"
        "data: ticket.csv\n"
        "epochs: 1\n"
        "lora:\n"
        "  r: 0\n"
        "  alhpa: 2\n"
        "epochs: 2\n"
        "precision: bf17\n"
        "system: $promt\n",
        prompt="",
    )
    assert [(m.line, m.fix) for m in found] == [
        (1, "Did you mean `model`?"),
        (2, "Did you mean `tickets.csv`?"),
        (5, ""),
        (6, "Did you mean `alpha`?"),
        (7, "Keep one of the two."),
        (8, "Did you mean `bf16`?"),
        (9, "Did you mean `$prompt`?"),
    ]
    assert "line 3" in found[4].message


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (HEAD + "system: Answer: yes\n", 3, "quotes"),
        (HEAD + "checkpointing: [0, 2\nepochs: 1\n", 3, "Close every bracket"),
        (HEAD + "lora:\n\tr: 1\n", 4, "tabs"),
        (HEAD + 'output: "C:\\data"\n', 3, "single quotes"),
        (HEAD + "lora: {r: 1, r: 2}\n", 3, "already set"),
        (HEAD + "lora: {r:1}\n", 3, "colon and a space"),
        (HEAD + "lora:\n  epochs: 1\n", 4, "top level"),
        (HEAD + "epochs:\n", 3, "has no value"),
        (HEAD + "epochs: nan\n", 3, "above 0"),
        (HEAD + "eval_data: 1.5\n", 3, "between 0 and 1"),
        (HEAD + "eval_data: 100%\n", 3, "between 0 and 1"),
        (HEAD + "eval_data: 0\n", 3, "a number of rows"),
        (HEAD + "eval_data: {source: $rows, limit: x}\n", 3, "`eval_data.limit`"),
        (HEAD + "hub_endpoint: mirror.example\n", 3, "https://"),
        (HEAD + "template_options: {tokenize: on}\n", 3, "`tokenize`"),
        ("model: ./absent\ndata: $rows\n", 1, "no folder"),
        ("model: a/b\ndata: rows\n", 2, "write `$rows`"),
        ("model: a/b\ndata: '$rows'\n", 2, "Remove the quotes"),
        ("model: a/b\n", None, "`data` is missing"),
        ("trainer.train()\n", 1, "`key: value`"),
    ],
)
def test_a_mistake_names_its_line_and_its_cure(text, line, words):
    (found,) = mistakes(text)
    assert found.line == line
    assert words in str(found)


def test_a_file_name_is_not_taken_for_the_system_prompt():
    Path("system.txt").write_text("Be brief.")
    (found,) = mistakes(HEAD + "system: system.txt")
    assert "$prompt" in found.fix


@pytest.mark.parametrize(
    "line", ["trainer: {hub_token: hf_secret}", "hub_endpoint: https://me:hf_secret@mirror.example"]
)
def test_credentials_are_refused_and_not_repeated(line):
    (found,) = mistakes(HEAD + line)
    assert "HF_TOKEN" in str(found)
    assert "hf_secret" not in found.model_dump_json()


def test_a_file_as_windows_saves_it():
    Path("recipe.yaml").write_bytes(
        ("\ufeff" + HEAD + "system: café\n").replace("\n", "\r\n").encode()
    )
    assert Recipe.from_yaml("recipe.yaml", {"rows": ROWS}).system == "café"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEAD + "system: " + "x" * 200_000, "longer than"),
        (HEAD + "trainer: " + "[" * 5000 + "]" * 5000, "nested"),
        (HEAD + "trainer: &a {b: *a}", "expands"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "expands",
        ),
    ],
    ids=["long", "deep", "cyclic", "multiplying"],
)
def test_past_the_limits_it_refuses(text, words):
    assert words in mistakes(text)[0].message


def test_python_gets_the_same_errors():
    with pytest.raises(RecipeError, match=r"2 mistakes(?s:.*)`epochs`\?") as caught:
        Recipe(model="a/b", data=ROWS, epoch=2, batch_size=True)
    assert "Traceback" not in "".join(caught.value._render_traceback_())


def test_execution_keys_do_not_identify_a_run():
    kinds = {name: key_of(field).kind for name, field in Recipe.model_fields.items()}
    execution = {name for name, kind in kinds.items() if kind == "execution"}
    how = {"checkpointing", "output", "save_every", "tracking", "hub_endpoint", "trust_remote_code"}
    assert execution == {
        *how,
        "ignore",
        "memory_limit",
        "fast_path",
        "devices",
        "strategy",
        "launcher",
    }
    plain = split_keys(read("trainer: {weight_decay: 0.1}"))[0]
    leaner = "checkpointing: on\ntrainer: {weight_decay: 0.1, per_device_train_batch_size: 1}"
    assert split_keys(read(leaner))[0] == plain
    assert split_keys(read("trainer: {weight_decay: 0.2}"))[0] != plain


def test_any_valid_recipe_survives_yaml_and_storage():
    rng = random.Random(0)
    Path("rows.csv").touch()
    choices = {
        "epochs": [1, 0.5, 1e-3],
        "learning_rate": ["auto", 2e-4, 1e-5],
        "checkpointing": ["on", "off", True, [], [0, 3]],
        "system": ["no", "007", "a: b", "two\nlines", "$5", "null", "漢字"],
        "eval_data": ["none", 0.25, 1, 30, "rows.csv", [{"source": "rows.csv", "limit": 3}]],
        "lora": [{"r": 2}, {"targets": ["q_proj"], "dropout": 0.1}],
        "trainer": [{"warmup_steps": 3, "per_device_train_batch_size": 2}, {"optim": "sgd"}],
    }
    for _ in range(150):
        keys = {name: rng.choice(choices[name]) for name in rng.sample(list(choices), 4)}
        keys |= {"model": "a/b", "data": "rows.csv"}
        expected = Recipe(**keys).model_dump()
        recipe = Recipe.from_yaml(yaml.safe_dump(keys, default_flow_style=rng.random() < 0.5))
        assert recipe.model_dump() == expected
        assert join_keys(*split_keys(recipe)).model_dump() == expected


def test_any_garbled_recipe_is_read_or_refused_with_a_line_inside_it():
    rng = random.Random(0)
    whole = (
        HEAD + "lora: {r: 4, targets: [a, b]}\neval_data:\n  - source: $rows\ntrainer:\n  x: 1\n"
    )
    refused = 0
    for _ in range(1500):
        text = list(whole)
        for _ in range(rng.randint(1, 4)):
            text[rng.randrange(len(text))] = rng.choice("{}[]:,-#&*!|>'\"%$?\t\n \0é1")
        found = []
        try:
            Recipe.from_yaml("".join(text) + "\n", {"rows": ROWS})
        except RecipeError as error:
            found = error.findings
        refused += bool(found)
        assert all(1 <= (m.line or 1) <= text.count("\n") + 2 for m in found)
    assert refused > 1000


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model:my-model", "line 1: A space is missing after `model:`. Write `model: my-model`."),
        ("model:my-model\ndata: a/b", "line 1: A space is missing"),
        ("data: a/b\nmodel:my-model\nepochs: 2", "line 2: A space is missing"),
        ("data: a/b\nlora:\n  r:8\n  alpha: 8", "line 3: A space is missing after `r:`"),
        ("data: a/b\nlora:\n  r:8", "with a space after the colon"),
        ("data: a/b\nsweep: {learning_rate: 1e-3}", "such as `[0.001, 0.002]`"),
    ],
)
def test_a_near_miss_is_shown_as_it_should_be_written(text, words):
    with pytest.raises(RecipeError) as caught:
        Recipe.from_yaml(f"{text}\n")
    assert words in str(caught.value)
