"""Tasks that are decided from answers alone, and scored with no table and no run."""

import ftmagic
from ftmagic.inference.evaluator import Evaluator
from ftmagic.inference.intervals import score_of
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.turns import message
from ftmagic.tasks.inferring import infer_task
from ftmagic.tasks.metrics import METRICS, metrics_named


def asked(references):
    return [
        Example([message("user", f"question {number}")], reference)
        for number, reference in enumerate(references)
    ]


def task_of(examples, earlier=None, **keys):
    recipe = PartialRecipe(**keys)
    return infer_task(recipe, [], examples, is_chat=True, earlier=earlier)


def predicted(answers):
    return [each if isinstance(each, Prediction) else Prediction(each) for each in answers]


def scored(name, answers, references, **keys):
    task = task_of(examples := asked(references), **keys)
    return score_of(METRICS[name], METRICS[name].count(task, predicted(answers), examples))


def shown(references, metrics=None, **answers):
    """The evaluation of these sides' answers. `references` may be examples."""
    examples = references if isinstance(references[0], Example) else asked(references)
    task = task_of(examples)
    evaluator = Evaluator(task, examples, metrics or metrics_named([*task.metrics]), [])
    sides = {side: predicted(each) for side, each in answers.items()}
    return ftmagic.Evaluation(evaluator.scores_of(sides, "logistic regression"))
