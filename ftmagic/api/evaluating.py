"""`run.evaluate()`: the tuned model's scores, beside the base's and a baseline's."""

from ftmagic.api.asking import examples_for
from ftmagic.api.evaluation import Evaluation
from ftmagic.api.views.front_end import working
from ftmagic.data.examples import evaluation_examples, training_sample
from ftmagic.inference.evaluator import Evaluator
from ftmagic.messages import FtmagicError, counted
from ftmagic.recipe.derived import method_of
from ftmagic.runs.held_model import held_model
from ftmagic.runs.watch import Watch
from ftmagic.tasks.metrics import metrics_named


def evaluate(run: Watch, data: object, metrics: object) -> Evaluation:
    asked = None if metrics is None else metrics_named(metrics)
    run.adapter()  # which says why, if nothing was trained
    folder, facts, rows = run.folder, run.facts, method_of(run.recipe).rows
    stored = folder.scores() if data is None and metrics is None else None
    if stored and stored.is_as_served and stored.summary.rows == facts.data.eval_rows:
        return Evaluation(stored)
    examples = evaluation_examples(folder, facts, rows) if data is None else examples_for(run, data)
    if not examples:
        raise FtmagicError(
            "This run has no evaluation set, and training rows would flatter it.",
            'Give rows that it has not seen, as in `evaluate("test.csv")`.',
        )
    with working("Evaluating", f"Asking both models {counted(len(examples), 'question')}…"):
        task, tuned = run.task, held_model(run)
        evaluator = Evaluator.of(task, examples, tuned.plain_predictor(), asked)
        training = training_sample(folder, facts, rows)
        return Evaluation(
            evaluator.scores(tuned.predictor(task), tuned.base_predictor(task), training)
        )
