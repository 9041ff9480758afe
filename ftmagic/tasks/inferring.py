"""Deciding a run's `Task` from its recipe and every training row."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ftmagic.messages import code, did_you_mean, mistake, recipe_error, shortened
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe, error_in
from ftmagic.records.data import IMBALANCED, SourceSummary
from ftmagic.records.scores import METRIC_SCALES, metric_name
from ftmagic.serving.cells import ColumnType, folded
from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import PROMPT_ROLES, PromptColumns, Roles, column_names
from ftmagic.serving.task import Field, Task, typed_label
from ftmagic.tasks.fields import FieldTally, continued
from ftmagic.tasks.kinds import KINDS, TextKind, is_imbalanced
from ftmagic.tasks.tally import Tally

_ANSWER_ROLES = ("completion", "chosen")
_YES, _NO = ("true", "yes", "1", "1.0", "positive", "on"), ("false", "no", "0", "0.0", "off")
# Rare labels are repeated until they have a row for every two of the commonest's.
_RARE_TO_COMMON, _MOST_REPEATS = 0.5, 20


def infer_task(
    recipe: Recipe,
    sources: Sequence[SourceSummary],
    examples: Iterable[Example],
    *,
    is_chat: bool,
    earlier: Task | None = None,
    kinds: Mapping[str, Sequence[str]] | None = None,
) -> Task:
    """`examples` are read once. `earlier` is the task of the run that this one continues.

    `kinds` allows only some kinds, and gives each its metrics. Records then have no fields.
    """
    is_asked, is_supervised = recipe.answers != "auto", method_of(recipe).is_supervised
    task = with_columns(recipe, sources, is_chat)
    fields = None if kinds else FieldTally(task)
    asked = "label" if recipe.labels != "auto" and not is_asked else recipe.answers
    tally = Tally.of(examples if is_chat or is_asked else (), asked, fields)
    kind = _kind_of(recipe, tally, earlier if is_chat else None, kinds or KINDS)
    earlier = earlier if earlier and earlier.kind == kind.name else None
    task = replace(task, kind=kind.name, allows_blank=bool(tally.blanks) and kind.name != "number")
    task = _with_listed_labels(recipe, kind.completed(task, tally, earlier), earlier)
    task = replace(task, positive=_positive(recipe, task, earlier))
    task = replace(task, fields=_fields(recipe, task, tally, earlier))
    listed = [each.label for each in recipe.metrics] if isinstance(recipe.metrics, tuple) else []
    usual = kind.metrics_for(task, has_positive=recipe.positive != "auto")
    metrics = [it for it in listed if it in METRIC_SCALES] or (kinds or {}).get(kind.name, usual)
    metrics = [metric_name(name, tally.is_model_labelled) for name in metrics]
    # What DPO's better answers happen to look like is nothing that the model was taught to keep to.
    is_taught = is_supervised or is_asked or (tally.rows and earlier and earlier.is_constrained)
    has_a_form = task.label_counts or task.schema or kind.name == "number"
    is_weighed = kind.name == "label" and is_supervised and IMBALANCED not in recipe.ignore
    return replace(
        task,
        metrics={name: METRIC_SCALES[name] for name in metrics},
        baselines=_baselines(task, kind),
        label_type=_label_type(task, earlier),
        label_weights=_label_weights(recipe, tally) if is_weighed else {},
        is_constrained=bool(is_chat and is_taught and has_a_form),
    )


def _kind_of(recipe: Recipe, tally: Tally, earlier: Task | None, names: Iterable[str]) -> TextKind:
    if recipe.answers == "number" and tally.no_number is not None:
        message = f"`answers` is `number`, and one answer is `{shortened(tally.no_number)}`."
        fix = "Write each as digits with a decimal point, and without a unit."
        raise recipe_error([mistake("answers", message, fix)])
    if recipe.answers != "auto":
        return KINDS[recipe.answers]
    if recipe.labels != "auto":
        are_tags = tally.labels and tally.labels.keys() - recipe.labels
        return KINDS["tags" if are_tags and KINDS["tags"].fits(tally, earlier) else "label"]
    if not tally.rows:
        return KINDS[earlier.kind if earlier else "text"]
    return next(kind for name, kind in KINDS.items() if name in names and kind.fits(tally, earlier))


def _with_listed_labels(recipe: Recipe, task: Task, earlier: Task | None) -> Task:
    """A listed label counts even without a row, and one that is not listed is a mistake."""
    if recipe.labels == "auto":
        return task
    listed = [replace(task, kind="label").as_trained(it) or it for it in recipe.labels]
    known = {*listed, *(earlier.label_counts if earlier else ())}
    if others := [label for label in task.label_counts if label not in known]:
        message = f"The rows have {code(others, most=5)}, which `labels` does not list."
        fix = did_you_mean(others[0], listed) or "List it, or mend those rows."
        raise error_in(recipe, mistake("labels", message, fix))
    counts = dict.fromkeys(listed, 0) | task.label_counts
    return replace(task, label_counts=dict(sorted(counts.items())))


def _fields(recipe: Recipe, task: Task, tally: Tally, earlier: Task | None) -> dict[str, Field]:
    names, asked = list((task.schema or {}).get("properties", ())), recipe.fields
    if unknown := next((name for name in asked if name not in names), None):
        fix = did_you_mean(unknown, names) or (
            f"They have {code(names)}." if names else "Remove it."
        )
        message = f"`fields` names `{shortened(unknown)}`, which the answers do not have as a key."
        raise recipe_error([mistake("fields", message, fix)])
    if not tally.fields or (earlier and not earlier.fields):
        return {}
    fields, before = tally.fields.fields(names, asked), earlier.fields if earlier else {}
    for name, kind in asked.items():
        types = {"copied": ["string"], "number": ["integer", "number"]}.get(kind)
        if fields[name].kind != kind or (types and fields[name].type not in types):
            message = f"`{name}` cannot be `{kind}`, since its values are of another type."
            raise recipe_error([mistake("fields", message, "Remove it from `fields`.")])
    return {
        name: field if name in asked else continued(field, before.get(name))
        for name, field in fields.items()
    }


def _positive(recipe: Recipe, task: Task, earlier: Task | None) -> str | None:
    counts, asked = task.label_counts, recipe.positive
    if task.kind != "label" or len(counts) != 2:
        if asked == "auto":
            return None
        about = KINDS[task.kind].description(task)
        message = f"`positive` names one of two labels, and these answers are {about}."
        raise recipe_error([mistake("positive", message, "Remove it.")])
    if asked == "auto" and earlier and earlier.positive in counts:
        return earlier.positive
    if asked == "auto":
        says_yes = [label for label in counts if label.casefold() in _YES]
        rarer = min(counts, key=counts.__getitem__)
        return says_yes[0] if says_yes and not is_imbalanced(counts) else rarer
    # YAML may have read `yes` as true.
    words = next((each for each in (_YES, _NO) if asked in ("true", "false") and asked in each), ())
    alike = [task.as_trained(asked), *(it for it in counts if it.casefold() in (asked, *words))]
    if not (found := next((each for each in alike if each in counts), None)):
        fix = did_you_mean(asked, counts) or f"The labels are {code(counts)}."
        raise recipe_error([mistake("positive", f"`{shortened(asked)}` is not a label.", fix)])
    return found


def _label_weights(recipe: Recipe, tally: Tally) -> dict[str, float]:
    """None where the user has weighed the sources."""
    counts = tally.labels or Counter()
    if not is_imbalanced(counts) or any(source.weight for source in recipe.data):
        return {}
    (commonest, most), *_ = counts.most_common(1)
    weight = round(min(_RARE_TO_COMMON * most / (counts.total() - most), _MOST_REPEATS), 1)
    return {label: weight for label in sorted(counts) if label != commonest}


def _baselines(task: Task, kind: TextKind) -> tuple[str, ...]:
    if kind.baseline != "tfidf":
        return (kind.baseline,)
    return ("tfidf", *(["similarity"] if task.joined_columns else []), "embeddings")


def with_columns(recipe: Recipe, sources: Sequence[SourceSummary], is_chat: bool) -> Task:
    choices: list[Roles] = []
    others: list[str] = []
    answers: list[str] = []
    types: dict[str, ColumnType] = {}
    for source, summary in zip(recipe.data, sources, strict=False):
        named = source.columns or recipe.columns
        roles: Roles = {**summary.columns, **(named.by_role() if named else {})}
        if (prompt := {role: roles[role] for role in roles if role in PROMPT_ROLES}) not in choices:
            choices.append(prompt)
        others += summary.unused_columns
        others += column_names(roles[role] for role in roles if role not in PROMPT_ROLES)
        answers += column_names(roles[role] for role in _ANSWER_ROLES if role in roles)
        for name, kind in summary.column_types.items():
            types[folded(name)] = kind if types.get(folded(name), kind) == kind else "other"
    columns = PromptColumns(choices, is_chat, others=list(map(folded, others)))
    return Task("text", columns, list(dict.fromkeys(answers)), types)


def _label_type(task: Task, earlier: Task | None) -> ColumnType:
    """The type of the answers' column, where it keeps every label apart from the others."""
    if task.kind == "tags":
        are_ids = task.tag_style.quote == "" and all(map(str.isdecimal, task.label_counts))
        return (
            "integer" if are_ids and max(map(len, task.label_counts), default=0) < 19 else "string"
        )
    kinds = {task.column_types.get(folded(name)) for name in task.answer_columns}
    kinds = kinds or {earlier.label_type if earlier else None}
    kind = "number" if kinds == {"integer", "number"} else kinds.pop() if len(kinds) == 1 else None
    labels = task.label_counts
    with suppress(ValueError):
        if kind in ("integer", "number", "boolean") and labels:
            values = {typed_label(text, kind) for text in labels}
            fits = all(abs(float(each)) < 2**63 for each in values)
            return kind if fits and len(values) == len(labels) else "string"
    return "string"
