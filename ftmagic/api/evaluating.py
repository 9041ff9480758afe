"""`run.evaluate()`: the tuned model's scores, beside the base's and a baseline's."""

from ftmagic.api.asking import questions_for
from ftmagic.api.evaluation import Evaluation
from ftmagic.api.result import Result
from ftmagic.api.views.front_end import working
from ftmagic.data.questions import as_scored, evaluation_questions, training_questions
from ftmagic.inference.scoring.examining import Examination
from ftmagic.inference.scoring.kinds import Text, kind_of_answers
from ftmagic.inference.scoring.own_metrics import metrics_named
from ftmagic.recipe.derived import method_of
from ftmagic.records.errors import FtmagicError
from ftmagic.records.scores import METRIC_NAMES
from ftmagic.records.wording import counted


def evaluate(run: Result, data: object, metrics: object) -> Evaluation:
    asked = {} if metrics is None else metrics_named(metrics)
    run.adapter()  # which says why, if nothing was trained
    folder, facts, rows = run.tracked.watch.folder, run.facts, method_of(run.recipe).rows
    assert facts.data
    stored = folder.scores() if data is None and metrics is None else None
    if stored and stored.summary.rows == facts.data.eval_rows:
        return Evaluation(stored)
    questions = (
        evaluation_questions(folder, facts, rows)
        if data is None
        else list(map(as_scored, questions_for(run, data)))
    )
    if not questions:
        raise FtmagicError(
            "This run has no evaluation set, and training rows would flatter it.",
            'Give rows that it has not seen, as in `evaluate("test.csv")`.',
        )
    with working("Evaluating", f"Asking both models {counted(len(questions), 'question')}…"):
        chosen, tuned = asked or metrics_named(usual_metrics(run)), run.predictor()
        return Evaluation(Examination.of(tuned, kind_of(run), questions, chosen).scores(tuned))


def kind_of(run: Result) -> Text:
    training = training_questions(run.tracked.watch.folder, run.facts, method_of(run.recipe).rows)
    return kind_of_answers(training, run.recipe.answers)


def usual_metrics(run: Result) -> list[str]:
    """A run keeps no function of the user's, so only the names among its metrics are known."""
    stated = run.facts.answers.metrics if run.facts.answers else []
    return [name for name in stated if name in METRIC_NAMES] or list(kind_of(run).metrics)
