"""`run.evaluate()`: the tuned model beside its base and a baseline, or against another system."""

import operator
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain

from ftmagic.api.asking import as_prompts, examples_for, rows_for
from ftmagic.api.reports import Evaluation
from ftmagic.api.views.front_end import working
from ftmagic.data.examples import (
    evaluation_examples,
    examples_in,
    training_rows,
    training_sample,
    validation_examples,
)
from ftmagic.data.splitting import prompt_digest
from ftmagic.inference.evaluator import Evaluator, Remarks, answers_of
from ftmagic.messages import FtmagicError, counted
from ftmagic.methods.method import Rows
from ftmagic.recipe.derived import method_of
from ftmagic.records.scores import Scores
from ftmagic.runs.closing import complete_scores
from ftmagic.runs.held_model import held_model
from ftmagic.runs.stages import stages_before
from ftmagic.runs.user_code import PackedCode
from ftmagic.runs.watch import Watch
from ftmagic.serving.predictor import Example, Prediction, Recorded
from ftmagic.tasks.metrics import Metric, metrics_named, why_unfit

Columns = Mapping[str, object] | None
Metrics = Mapping[str, Metric] | None


def closing_scores(run: Watch, code: PackedCode | None = None) -> Scores | None:
    """The stored scores. Where a stop or a kill cut them off, they are taken now."""
    if not run.latest().lacks_scores:
        return run.folder.scores()
    with working("Evaluating", "Computing the scores that the run did not finish…"):
        return complete_scores(run, code or PackedCode())


def evaluate(
    run: Watch, data: object, metrics: object, columns: Columns, against: Watch | str | None
) -> Evaluation:
    asked = None if metrics is None else metrics_named(metrics)
    run.adapter()  # which says why, if nothing was trained
    if data is None and (columns or isinstance(against, str)):
        which = "`columns` names" if columns else "`against` names one of"
        raise FtmagicError(f"{which} a table's columns, and there is no table.", "Give `data`.")
    if against is not None:
        return Evaluation(_against(run, data, asked, columns, against))
    stored = closing_scores(run) if data is None and metrics is None else None
    if stored and stored.is_as_served and stored.summary.rows == run.facts.data.test_rows:
        return Evaluation(stored)
    examples = examples_to_score(run, data, columns)
    with working("Evaluating", f"Asking the models {counted(len(examples), 'question')}…"):
        evaluator, tuned = _evaluator(run, examples, asked), held_model(run)
        chose = {each.key for each in validation_examples(run.folder, run.facts, _rows_of(run))}
        if data is not None and (count := sum(each.key in chose for each in evaluator.examples)):
            remark = f"{count:,} of these rows chose the run's weights, unlike those of `.scores`"
            evaluator.remarks.append(("Rows", remark))
        models = tuned.predictor(run.task), tuned.base_predictor(run.task)
        return Evaluation(evaluator.scores(*models, _training(run), None, run.recipe.hub_endpoint))


def _rows_of(run: Watch) -> Rows:
    return method_of(run.recipe).rows


def _training(run: Watch) -> list[Example]:
    return training_sample(run.folder, run.facts, _rows_of(run))


def examples_to_score(run: Watch, data: object, columns: Columns) -> list[Example]:
    if data is not None:
        return examples_for(run, data, columns=columns)
    if not (examples := evaluation_examples(run.folder, run.facts, _rows_of(run))):
        raise FtmagicError(
            "This run has no evaluation set, and training rows would flatter it.",
            'Give rows that it has not seen, as in `data="test.csv"`.',
        )
    return examples


def _evaluator(run: Watch, examples: list[Example], metrics: Metrics) -> Evaluator:
    if unfit := why_unfit(metrics or (), run.task, examples):
        raise FtmagicError(unfit[0], "Leave it out of `metrics`.", id="metric-unfit")
    return Evaluator.of(run.task, examples, held_model(run).plain_predictor(), metrics)


def _against(
    run: Watch, data: object, metrics: Metrics, columns: Columns, other: Watch | str
) -> Scores:
    """`other` is a run, or the name of a column of answers."""
    if isinstance(other, str):
        if as_prompts(data) is not None:
            raise FtmagicError(
                "`against` names a column, and these are bare prompts.", "Give a table."
            )
        rows = list(rows_for(run, data, columns, {"against": other}))
        found = [(it, row["against"]) for row in rows for it in examples_in([row], _rows_of(run))]
        ours, texts = [each for each, _ in found], [text for _, text in found]
    else:
        other.adapter()
        ours = examples_to_score(run, data, columns)
        theirs = _as_the_other_reads_them(run, other, data, columns) or ours
    is_spent, remarks = spent_rows(run, ours)
    if not isinstance(other, str):
        also, more = spent_rows(other, theirs)
        is_spent, remarks = list(map(operator.or_, is_spent, also)), remarks + more
    unseen = [replace(each, id=str(n)) for n, each in enumerate(ours) if not is_spent[n]]
    if not unseen:
        raise FtmagicError(
            "Each of these rows has trained one of the runs, or has chosen its weights.",
            "Give rows that neither has seen.",
        )
    if spent := sum(is_spent):
        remarks.append(
            ("Left out", f"{counted(spent, 'row')} that trained a run or chose its weights")
        )
    with working("Evaluating", f"Asking both {counted(len(unseen), 'question')}…"):
        evaluator = _evaluator(run, unseen, metrics)
        numbers = [int(each.id) for each in evaluator.examples]
        with held_model(run).predictor(run.task) as predictor:
            own = Recorded(answers_of(predictor, evaluator.examples))
        del predictor  # since two models may not fit
        if isinstance(other, str):
            answers = [Prediction(texts[number] or None) for number in numbers]
        else:
            with held_model(other).predictor(other.task) as predictor:
                answers = answers_of(predictor, [theirs[number] for number in numbers])
        if blanks := sum(each.text is None for each in answers):
            remarks.append(
                ("Unanswered", f"{counted(blanks, 'row')} by the other, counted as wrong")
            )
        answers = [replace(it, text=it.text and run.task.as_trained(it.text)) for it in answers]
        evaluator.remarks.extend(remarks)
        scores = evaluator.scores(
            nullcontext(own), None, _training(run), answers, run.recipe.hub_endpoint
        )
    name = other if isinstance(other, str) else other.folder.label
    return scores.model_copy(
        update={"summary": scores.summary.model_copy(update={"against": name})}
    )


def _as_the_other_reads_them(
    run: Watch, other: Watch, data: object, columns: Columns
) -> list[Example] | None:
    """None where both runs make the same prompt of a row."""
    if columns or other.task.columns.choices == run.task.columns.choices:
        return None
    if data is None:
        raise FtmagicError(
            "These runs make their prompts from different columns.",
            "Give a table that has the columns of both.",
        )
    return examples_for(other, data)


def spent_rows(run: Watch, examples: list[Example]) -> tuple[list[bool], Remarks]:
    """For each example, whether the run or an earlier stage has learnt anything from its prompt."""
    asked, (stages, earlier) = {each.key for each in examples}, stages_before(run)
    trained = (each for row in training_rows(run.folder, run.facts) for each in examples_in([row]))
    watched = evaluation_examples if _chose_by_all(run) else validation_examples
    known = chain(trained, watched(run.folder, run.facts, _rows_of(run)))
    seen, before = asked.intersection(each.key for each in known), set(earlier[:, 0].tolist())
    unknown = [each.run for each in stages if not each.rows_are_known]
    remarks = [("Not checked", f"whether `{name}` trained on these rows") for name in unknown]
    return [each.key in seen or prompt_digest(each) in before for each in examples], remarks


def _chose_by_all(run: Watch) -> bool:
    """Whether no evaluation rows were kept out of the choice of its weights."""
    scoring, data = run.facts.scoring, run.facts.data
    return not data.validation_numbers and bool(
        run.state.candidates or (scoring and scoring.keeps_best)
    )
