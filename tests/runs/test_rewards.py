"""Reward functions on their way to the worker, and when they are called there."""

import hashlib
import linecache
import os
import pickle
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ftmagic
from ftmagic import FtmagicError, Recipe, RecipeError
from ftmagic.methods.grpo.rewards import CheckedReward
from ftmagic.runs.user_code import pack_code
from tests.support.reports import complaints, finding
from tests.support.tiny import OF_METHOD

HEAD = "method: grpo\nmodel: m\ndata: owner/rows\n"


def packed(code, rewards="$score"):
    """As from a cell, whose source IPython keeps in `linecache`."""
    variables, name = {"__name__": "__main__"}, f"<cell {hash(code)}>"
    linecache.cache[name] = len(code), None, code.splitlines(True), name
    exec(compile(code, name, "exec"), variables)
    return pack_code(Recipe.from_yaml(f"{HEAD}rewards: {rewards}", variables))


def test_one_that_cannot_travel_is_named_with_the_object_at_fault():
    code = (
        "import threading\nlock = threading.Lock()\n"
        "def judge(text):\n    with lock: return 1\n"
        "def score(completions): return [judge(each) for each in completions]"
    )
    with pytest.raises(RecipeError, match=r"(?is)line 4.*`score`.*`lock`, a lock, through `judge`"):
        packed(code)


def identity(code, rewards="$score"):
    parcel = packed(code, rewards)
    return parcel.digest, str(sorted(parcel.values.items()))


def test_an_edit_of_its_code_or_its_constants_makes_another_run():
    code = "N, seen = 1, []\ndef half(x): return x / 2\nscore = lambda completions: [half(N), seen]"
    edits = (("N, seen = 1", "N, seen = 2"), ("x / 2", "x / 3"), ("half(N)", "-half(N)"))
    assert len({identity(code.replace(*edit)) for edit in edits} | {identity(code)}) == 4
    assert identity(f"\n# moved\n{code}\nunread = [1]") == identity(code)


IN_ANY_PYTHON = """
import dataclasses, re
from json import loads
@dataclasses.dataclass
class Judge:
    most: int = 3
    def worth(self, text): return [f"{each:>{self.most}}!" for each in text if each in {"a", "b"}]
judge, (short, long) = Judge(), (lambda text: len(text) < 9, lambda text: len(text) > 9)
def score(completions):
    "Its docstring."
    return [len(judge.worth(c)) + short(c) + bool(re.match("a", loads(c))) for c in completions]
"""


def test_its_identity_is_the_same_in_every_python():
    """The digests are those of Python 3.11, 3.12 and 3.13, and stored runs are found by them."""
    digest, values = identity(IN_ANY_PYTHON)
    assert (digest[:16], hashlib.sha256(values.encode()).hexdigest()[:16]) == (
        "48914957a53c8c8d",
        "e3fb8969a219b835",
    )
    assert identity(IN_ANY_PYTHON.replace("Its docstring", "Another")) == (digest, values)
    assert identity(IN_ANY_PYTHON.replace("> 9", "> 8")) == (digest, values)
    assert identity(IN_ANY_PYTHON.replace("< 9", "<= 9"))[0] != digest


def test_a_script_that_was_edited_since_it_ran_is_known_by_what_ran():
    def digest(ran, edited):
        Path("mine.py").write_text(f"def score(completions): return [{ran}]")
        score = runpy.run_path("mine.py", run_name="__main__")["score"]
        Path("mine.py").write_text(f"def score(completions): return [{edited}]")
        return pack_code(Recipe(model="a/b", data="a/b", method="grpo", rewards=[score])).digest

    assert digest(1, 20) != digest(20, 20)


IMPORTS = "import collections, dataclasses, decimal, functools, re, types, numpy, pandas, torch\n"
# Each defines `X` from `N`.
READ = [
    "X = {'a': [N]}",
    "X = [{'a', 'b', 'c', N}]",
    "X = ([N],)",
    "X = collections.Counter(a=N)",
    "X = []; X += [X, N]",
    "X = numpy.arange(2000) == N + 1000",
    "X = pandas.DataFrame({'a': [['x'], [N]]})",
    "X = pandas.Series([5], [N])",
    "X = torch.tensor([N], dtype=torch.bfloat16)",
    "X = torch.nn.Embedding.from_pretrained(torch.ones(1, 1) * N)",
    "X = types.SimpleNamespace(a=[N])",
    "X = decimal.Decimal(N)",
    "X = re.compile('a', re.I if N > 1 else 0)",
    "X = {'a': N}.get",
    "X = [lambda: N]",
    "X = functools.partial(max, [N])",
    "class X: table = [N]",
    "class Base:\n @staticmethod\n def f(): return N\nclass X(Base): pass",
    "@dataclasses.dataclass(slots=True)\nclass C: _a: list\nX = C([N])",
    "def X(table=[N]): pass",
]


def reading(definition, number):
    return IMPORTS + re.sub(r"\bN\b", str(number), definition) + "\nscore = lambda completions: X"


@pytest.mark.parametrize("definition", READ)
def test_whatever_it_reads_belongs_to_the_run(definition):
    one, again, other = (identity(reading(definition, number)) for number in (1, 1, 2))
    assert one == again != other


def test_its_identity_is_the_same_in_another_process():
    script = "from tests.runs.test_rewards import *\nprint([identity(reading(d, 1)) for d in READ])"
    environ = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(Path(__file__).parents[2])}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environ, text=True)
    assert printed.strip() == str([identity(reading(each, 1)) for each in READ])


def test_what_a_module_of_the_users_holds_counts_too(monkeypatch):
    Path("my_rewards.py").write_text("TABLE = {'a': 1}\ndef score(completions): return TABLE")
    monkeypatch.syspath_prepend(Path.cwd())
    ways = [
        ("", "my_rewards:score"),
        ("import my_rewards as m\nscore = lambda completions: m.TABLE",),
    ]
    before = [identity(*way) for way in ways]
    sys.modules["my_rewards"].TABLE["a"] = 2
    assert all(identity(*way) != each for way, each in zip(ways, before, strict=True))
    del sys.modules["my_rewards"]


@pytest.mark.usefixtures("in_process")
def test_an_edited_dict_gives_a_new_run_and_says_so(recipe):
    worth = {"a": 1}

    def score(completions):
        return [sum(worth.get(sign, 0) for sign in text) + len(text) for text in completions]

    asked = recipe(**OF_METHOD["grpo"] | {"rewards": [score]}, max_steps=1)
    first = ftmagic.train(asked)
    worth["a"] = 2
    second = ftmagic.train(asked)
    assert second.path != first.path
    assert "`score: worth`" in finding(second.report, "reward-values-changed").message
    worth["a"] = 1
    assert ftmagic.train(asked).path == first.path

    shutil.rmtree(second.path)
    (first.path / "reward-values.json").unlink()  # as release 0.1 stored it
    found = ftmagic.train(asked)
    assert (found.path, complaints(found.report)[0]) == (first.path, "reward-values-changed")
    worth["a"] = 3
    assert ftmagic.train(asked).path != first.path


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("wanted", ["<|im_start|>", "no such text"])
def test_one_that_looks_for_a_special_token_is_told_why_it_finds_none(recipe, wanted):
    def score(completions):
        return [float(wanted in text) for text in completions]

    fields = {"max_completion_length": 24, "temperature": 100}  # so that every token comes up
    asked = recipe(**OF_METHOD["grpo"] | {"rewards": [score], "trainer": fields})
    refusal = finding(ftmagic.check(asked), "reward-constant")
    is_special = wanted.startswith("<")
    assert refusal.level == "error"
    assert (f"looks for `{wanted}`" in refusal.message) == is_special
    assert ("look for 1 in" in refusal.fix) == is_special != ("never succeeds" in refusal.fix)


def test_one_in_a_file_or_a_module_needs_no_notebook():
    Path("mine.py").write_text("def score(completions): return [7]")
    parcel = packed("", "[mine.py:score, tests.support.tiny:share_of_vowels, mine.py:score]")
    functions = pickle.loads(parcel.pickled)["rewards"]
    assert [*functions] == ["score", "share_of_vowels", "score-2"]
    assert pickle.loads(functions["score"])(["a"]) == [7]
    for wrong, words in (
        ("mine.py:other", "no function `other`"),
        ("gone.py:f", "cannot be loaded"),
    ):
        with pytest.raises(RecipeError, match=words):
            packed("", wrong)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("", "there are none"),
        ("rewards: score", r"write `\$score`"),
        ("rewards: [a:b]\nbatch_size: 6", "Set `batch_size: 8`"),
        ("rewards: [a:b]\ntrainer: {num_generations: 1}", "whole number from 2"),
        ("rewards: [a:b]\ntrainer: {reward_weights: [1, 2]}", "2 weights for 1 reward"),
        ("rewards: [a:b]\ndevices: 4", "has 2 prompts"),
    ],
)
def test_groups_and_batches_are_checked_before_anything_is_read(lines, words):
    with pytest.raises(RecipeError, match=words):
        Recipe.from_yaml(HEAD + lines)


def called(function):
    record = {"messages": [{"content": "q"}], "columns": {"answer": "a"}, "is_text": True}
    from_trl = dict.fromkeys(("completion_ids", "trainer_state", "log_extra", "log_metric"))
    return CheckedReward("score", function)([record] * 2, ["a", "b"], **from_trl)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda completions, answers: [], "takes `answers`.*Did you mean `answer`"),
        (
            lambda completions: [each[0]["content"] for each in completions],
            "TypeError.*like this: 'a'",
        ),
        (lambda completions: 1.0, "no list"),
        (lambda completions: [1], "1 value for 2"),
        (lambda completions: ["1", "2"], "no finite number"),
        (lambda completions: [float("nan"), 1], "no finite number"),
    ],
)
def test_one_that_goes_wrong_is_named_with_its_fault(function, words):
    with pytest.raises(FtmagicError, match=f"`score`.*{words}"):
        called(function)


def test_it_may_be_async_pass_on_a_row_or_give_booleans():
    async def score(completions, answer):
        return [completions[0] == answer[0], None]

    assert called(score) == [1.0, None]


def test_an_edit_inside_a_set_is_another_reward():
    rewards = [
        lambda completions: completions[0] in {"yes", "no"},
        lambda completions: completions[0] in {"cat", "dog"},
    ]
    recipes = [Recipe(model="a/b", data="a/b", method="grpo", rewards=[each]) for each in rewards]
    assert len({pack_code(each).digest for each in recipes}) == 2
