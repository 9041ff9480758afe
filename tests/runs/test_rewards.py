"""Reward functions on their way to the worker, and when they are called there."""

import pickle
from pathlib import Path

import pytest

from ftmagic import FtmagicError, Recipe, RecipeError
from ftmagic.runs.rewards import pack_rewards
from ftmagic.training.rewards import CheckedReward

HEAD = "method: grpo\nmodel: m\ndata: owner/rows\n"


def packed(code, rewards="$score"):
    variables = {"__name__": "__main__"}
    exec(code, variables)
    return pack_rewards(Recipe.from_yaml(f"{HEAD}rewards: {rewards}", variables))


def test_one_that_cannot_travel_is_named_with_the_object_at_fault():
    code = (
        "import threading\nlock = threading.Lock()\n"
        "def judge(text):\n    with lock: return 1\n"
        "def score(completions): return [judge(each) for each in completions]"
    )
    with pytest.raises(RecipeError, match=r"(?is)line 4.*`score`.*`lock`, a lock, through `judge`"):
        packed(code)


def test_an_edit_of_its_code_or_its_constants_makes_another_run():
    code = "N, seen = 1, []\ndef half(x): return x / 2\nscore = lambda completions: [half(N), seen]"
    edits = (("N, seen = 1", "N, seen = 2"), ("x / 2", "x / 3"), ("half(N)", "-half(N)"))
    digests = {packed(code.replace(*edit)).digest for edit in edits}
    assert len(digests | {packed(code).digest}) == 4
    assert packed(f"\n# moved\n{code}\nseen.append(1)").digest == packed(code).digest


def test_one_in_a_file_or_a_module_needs_no_notebook():
    Path("mine.py").write_text("def score(completions): return [7]")
    parcel = packed("", "[mine.py:score, tests.support.tiny:share_of_vowels, mine.py:score]")
    functions = pickle.loads(parcel.pickled)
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
    assert len({pack_rewards(each).digest for each in recipes}) == 2
