"""Faults in the answers that would cap any score, and keys that need an evaluation set."""

from ftmagic.messages import code, counted
from ftmagic.recipe.derived import keys_that_evaluate
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.scores import Answers


@check("answers-conflict", "recipe")
def prompts_have_one_answer(answers: Answers | None = None) -> Findings:
    """Whether one prompt carries different labels or records."""
    if answers and (prompts := answers.conflicting):
        yield found(
            "warning",
            f"The training data has {counted(prompts.count, 'prompt')} with more than one answer, "
            "of which the model can give only one.",
            "Keep the right one. If another column decides, list it under `prompt` in `columns`.",
            evidence=prompts,
            key="data",
        )


@check("labels-near-duplicate", "recipe")
def labels_differ(answers: Answers | None = None) -> Findings:
    """Whether labels differ only in case, spacing or punctuation."""
    if answers and (labels := answers.near_duplicates):
        yield found(
            "error",
            f"The training data spells {counted(labels.count, 'label')} in more than one way, and "
            "each spelling is learnt as a label of its own.",
            "Spell each alike. If they do differ, add `ignore: [labels-near-duplicate]`.",
            evidence=labels,
            key="data",
        )


@check("labels-rare", "recipe")
def labels_are_frequent_enough(answers: Answers | None = None) -> Findings:
    """Whether each label has enough training rows to be learnt."""
    if answers and (labels := answers.rare):
        yield found(
            "warning",
            f"The training data has {counted(labels.count, 'label')} with too few rows to learn.",
            "Add rows, or merge such labels into others.",
            evidence=labels,
            key="data",
        )


@check("evaluation-set-needed", "recipe", can_be_ignored=False)
def there_are_rows_to_judge_by(recipe: Recipe, data: Data) -> Findings:
    """Whether `metrics`, `keep: best`, `patience` and `sweep` have an evaluation set to go by."""
    if (keys := keys_that_evaluate(recipe)) and data.rows and not data.eval_rows:
        yield found(
            "error",
            f"There is no evaluation set for {code(keys)} to go by: {data.eval_reason}.",
            "Set `eval_data` to a share such as `0.2`, or to rows of its own.",
            key=keys[0],
        )
