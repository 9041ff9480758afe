"""Faults in the rows and their answers, and keys that need an evaluation set."""

from ftmagic.messages import code, columns_line, counted
from ftmagic.recipe.derived import keys_that_evaluate
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.sources import ByColumn
from ftmagic.records.checks import Findings, check, found, harmful_rows
from ftmagic.records.data import IMBALANCED, Data, SourceSummary
from ftmagic.records.facts import Route
from ftmagic.records.model import Model
from ftmagic.records.scores import Answers

_MOST_LABELS, _ANSWERS_A_PROMPT = 500, 10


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


@check("field-values-stray", "recipe")
def values_fit_their_fields(answers: Answers | None = None) -> Findings:
    """Whether each copied value stands in its row's text, and each choice is spelt as usual."""
    if answers and (values := answers.strays):
        yield found(
            "warning",
            f"The model cannot give {counted(values.count, 'training value')}, since a copied "
            "value is a span of the text, and a choice has its usual spelling.",
            "Correct them, or set `fields: {NAME: free}`.",
            evidence=values,
            key="data",
        )


@check(IMBALANCED, "recipe")
def labels_are_balanced(answers: Answers | None = None) -> Findings:
    """Whether one label has so many of the rows that a model could give it everywhere."""
    if not (answers and answers.commonest_share):
        return
    cause = (
        f"The labels are imbalanced: the commonest has {answers.commonest_share:.0%} of the rows"
    )
    main = "".join(f" The main metric is `{name}`." for name in answers.metrics[:1])
    if answers.rare_weight > 1:
        yield found(
            "fixed",
            f"{cause}. An epoch takes each other row {answers.rare_weight:g} times.{main}",
            f"To take each row once, add `ignore: [{IMBALANCED}]`.",
        )
    else:
        message = f"{cause}, and the model may give it everywhere.{main}"
        yield found("warning", message, "Add rows of the other labels, or weigh them.", key="data")


@check("metric-unfit", "recipe")
def metrics_fit_the_answers(answers: Answers | None = None) -> Findings:
    """Whether each of `metrics` can score this kind of answers."""
    for cause in answers.unfit if answers else ():
        yield found("error", cause, "Remove it from `metrics`, or set `answers`.", key="metrics")


@check("eval-groups-split", "recipe")
def groups_stay_together(recipe: Recipe, sources: list[SourceSummary], data: Data) -> Findings:
    """Whether a column holds groups, such as customers, that lie on both sides of the split."""
    if not data.eval_rows or isinstance(recipe.eval_data, tuple | ByColumn):
        return
    if groups := {name: n for each in sources for name, n in each.likely_groups.items()}:
        name = max(groups, key=groups.__getitem__)
        yield found(
            "warning",
            f"`{name}` looks like a group: the rows share its {counted(groups[name], 'value')}, "
            "so the model is scored on ones that it has trained on.",
            f"If it will meet new ones, set `eval_data: {{group: {name}}}`.",
            key="eval_data",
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


def _longer_limit(data: Data, model: Model) -> str:
    if model.context and data.longest > model.context:
        splits = "" if data.conversations else ", as `long_rows: split` does"
        return f"The model reads {model.context:,} tokens at most: shorten or split those{splits}."
    return f"Set `max_length: {data.longest}` or `auto`, which keeps every row whole."


@check("no-rows-left", "recipe", can_be_ignored=False)
def rows_remain(data: Data) -> Findings:
    """Whether any row is left to train on."""
    if not data.rows:
        message = f"None of the {counted(data.rows_dropped, 'row')} can be trained on."
        yield found("error", message, "The other findings say why.", key="data")


@check("max-length-beyond-model")
def model_can_read_the_rows(data: Data, model: Model) -> Findings:
    """Whether the rows, as cut, are within the model's own limit."""
    if model.context and min(data.longest, data.max_length) > model.context:
        yield found(
            "error",
            f"Rows of up to {min(data.longest, data.max_length):,} tokens would reach a model "
            f"that reads {model.context:,}.",
            f"Set `max_length: {model.context}` or `auto`.",
            in_code=f"Cut the rows to {model.context:,} tokens, as with `max_length`.",
            key="max_length",
        )


@check("truncation-removes-answer")
def answers_survive_the_cut(data: Data, model: Model) -> Findings:
    """Whether rows are cut at `max_length`, or lose their whole answer to the cut."""
    cut, gone = data.having("cut"), data.having("cut_away")
    limit, fix = f"the cut at {data.max_length:,} tokens", _longer_limit(data, model)
    in_code = "Raise `max_length`, or pass `max_length=None` to keep every row whole."
    if gone:
        why = "longer than" if data.kind == "prompts" else "with nothing to learn before"
        yield found(
            "error" if gone.count > data.rows else "warning",
            f"Left out {counted(gone.count, 'row')} {why} {limit}.",
            fix,
            in_code=in_code,
            evidence=gone,
            key="max_length",
        )
    if cut:
        message = f"The end of {counted(cut.count, 'row')} is lost to {limit}."
        yield found("warning", message, fix, in_code=in_code, evidence=cut, key="max_length")
    if not (cut or gone or data.having("no_stop")):
        yield found("ok", f"No row is cut; the longest has {data.longest:,} tokens.")


@check("stop-token-not-trained")
def answers_end_on_a_stop_token(data: Data, model: Model, route: Route) -> Findings:
    """Whether each trained answer ends on a token that stops generation."""
    if data.kind == "prompts":
        return
    if not data.template.stop_ids:
        yield found("not_checked", "Without a tokenizer, the stop token is not known.")
        return
    if not (open_ended := data.having("no_stop")):
        if not data.having("stop_masked"):
            yield found("ok", "Every trained answer ends on a stop token.")
        return
    if route == "recipe":
        which = "whose answer is cut before its stop token, which teaches the model to run on"
        yield harmful_rows(data, "no_stop", which, _longer_limit(data, model), "max_length")
        return
    yield found(
        "warning",
        f"In {counted(open_ended.count, 'row')} an answer has no stop token, which teaches the "
        "model to run on.",
        "Raise `max_length`, so that rows keep their end."
        if data.having("cut")
        else f"End each row on `{data.template.stop_token}`, and give it a label. If the template "
        "ends turns on another token, add that one to `generation_config.eos_token_id`.",
        evidence=open_ended,
    )


@check("assistant-mask-empty", "recipe")
def rows_have_answers(data: Data) -> Findings:
    """Whether every row has something to learn."""
    if data.kind == "prompts":
        return
    if not (silent := data.having("no_answer")):
        yield found("ok", "Every row has an answer or a text to learn.")
        return
    yield found(
        "warning",
        f"Left out {counted(silent.count, 'row')} without an assistant turn or a text to learn.",
        "Add the answers, or set `train_on: everything`.",
        evidence=silent,
    )


@check("assistant-mask-empty", "trainer", can_be_ignored=False)
def rows_have_labels(data: Data) -> Findings:
    """Whether every row has something to learn."""
    if not (silent := data.having("no_answer")):
        yield found("ok", "Every row has labels.")
        return
    yield found(
        "warning" if data.trained_tokens else "error",
        f"Every label is masked in {counted(silent.count, 'row')}, which gives a loss of 0 or NaN.",
        "Either the marker that the collator looks for is not among the tokens, or the answer "
        "lies past `max_length`. The rows above show what is trained.",
        evidence=silent,
    )


@check("empty-answers", "recipe")
def answers_have_text(recipe: Recipe, data: Data) -> Findings:
    """Whether any answer is empty."""
    if data.kind == "prompts":
        return
    if data.having("empty_answer") and recipe.answers == "tags":
        which = "with a blank answer, which may mean no tags or not labelled"
        yield harmful_rows(data, "empty_answer", which, "Write `[]` for no tags.")
    elif data.having("empty_answer"):
        which = "with an empty answer, which teaches the model to say nothing"
        yield harmful_rows(data, "empty_answer", which, "Fill the answers in.")
    else:
        yield found("ok", "No answer is empty.")


@check("empty-prompts", "recipe")
def prompts_have_text(data: Data) -> Findings:
    """Whether any user turn is empty."""
    if data.having("empty_prompt"):
        yield harmful_rows(data, "empty_prompt", "with an empty prompt", "Fill the prompts in.")


@check("columns-swapped", "recipe")
def prompts_tell_rows_apart(data: Data, sources: list[SourceSummary]) -> Findings:
    """Whether a few prompts have very many answers, as when labels are taken for the prompts."""
    prompts, answers = data.distinct_prompts, data.distinct_answers
    if 0 < prompts <= _MOST_LABELS and answers >= _ANSWERS_A_PROMPT * prompts:
        columns = sources[0].columns if sources else {}
        swapped = {"prompt": columns.get("completion", ""), "completion": columns.get("prompt", "")}
        line = f" with `{columns_line(swapped)}`" if all(swapped.values()) else ""
        yield found(
            "error",
            f"The rows have only {counted(prompts, 'different prompt')} for {answers:,} different "
            "answers, so the prompt's column seems to hold the labels.",
            f"Swap the two{line}. If the model is to write many answers to one prompt, add "
            "`ignore: [columns-swapped]`.",
            key="columns",
        )


@check("duplicate-rows", "recipe")
def rows_differ(data: Data) -> Findings:
    """Whether training rows repeat."""
    if not (repeats := data.having("duplicate")):
        yield found("ok", "No training row repeats.")
        return
    yield found(
        "warning",
        f"The training data has {counted(repeats.count, 'repeat')} of an earlier row, and each "
        "is trained on again.",
        "Remove them, unless they are meant to weigh more.",
        evidence=repeats,
    )


@check("eval-rows-in-training")
def held_out_rows_are_unseen(recipe: Recipe, data: Data) -> Findings:
    """Whether evaluation rows are also trained on."""
    are_left_out = "leaked" in data.left_out_for
    if seen := data.having("seen_before"):
        rows = f"{counted(seen.count, 'evaluation row')} that an earlier stage trained on"
        yield found(
            "warning" if data.eval_rows else "error",
            f"Left out {rows}." if are_left_out else f"The scores flatter by {rows}.",
            "Give `eval_data` rows that no stage has trained on.",
            evidence=seen,
            key="eval_data",
        )
    if data.having("leaked"):
        which = "that `eval_data` also has, which flatters the scores"
        fix = "Give `eval_data` rows of its own, or a share such as `0.1`."
        yield harmful_rows(data, "leaked", which, fix, "eval_data")
    elif data.eval_rows and data.earlier_rows_unknown and not seen:
        yield found("not_checked", "Whether an earlier stage trained on evaluation rows.")
    elif data.eval_rows and not seen:
        yield found("ok", "No evaluation row is trained on.")
    elif recipe.eval_data not in ("auto", "none") and data.rows and not data.eval_rows:
        message = "No row could be held out, so there will be no evaluation loss."
        fix = "Hold out fewer rows than `data` has, or give `eval_data` rows of its own."
        yield found("warning", message, fix, key="eval_data")
