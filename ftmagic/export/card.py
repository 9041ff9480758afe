"""The model card of an export. It may be published, so it names no path, source or row."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from ftmagic.data.examples import training_rows
from ftmagic.export.format import ModelFormat
from ftmagic.messages import code, counted, numbered
from ftmagic.methods import METHODS, evaluation_change, method_of_run
from ftmagic.recipe.derived import lora_of, model_of
from ftmagic.recipe.mistakes import key_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.values import CODE_KEYS
from ftmagic.records.ladder import ModelName
from ftmagic.records.scores import Summary
from ftmagic.runs.base import folder_of, recipe_on_its_base
from ftmagic.runs.stages import stage_recipes

_SOURCE_OPTIONS = ("limit", "sample", "weight", "documents", "columns")
_NAMES_A_PLACE = re.compile(r"(^|_)(dir|path|name|host|url|id|project)$")

_STORED = {"4bit": "NF4 with double quantization", "8bit": "in 8 bits", "none": "unquantized"}


def without_places(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys that decide what is learnt, with a `$name` for whatever lies with the user."""
    fields = Recipe.model_fields
    kept = {name: each for name, each in keys.items() if key_of(fields[name]).kind == "experiment"}
    for key in kept.keys() & {"data", "eval_data", "corrections"}:
        if isinstance(sources := kept[key], list):
            names = (name.replace("-", "_") for name in numbered(key))
            kept[key] = [
                {name: each for name, each in source.items() if name in _SOURCE_OPTIONS}
                | {"source": f"${next(names)}"}
                for source in sources
            ]
    for key in kept.keys() & CODE_KEYS:
        if isinstance(labels := kept[key], list):
            kept[key] = [re.sub(r".*:", "$", label) for label in labels]
    if isinstance(named := kept.get("model"), list):
        kept["model"] = list(map(_without_folder, named))
    elif named:
        kept["model"] = _without_folder(named)
    if "teacher" in kept:
        kept["teacher"] = "$teacher"
    if kept.get("chat_template", "chatml") != "chatml":
        kept["chat_template"] = "$chat_template"
    if "trainer" in kept:
        kept["trainer"] = {
            name: each
            for name, each in kept["trainer"].items()
            if not _NAMES_A_PLACE.search(name) and not re.search(r"[/\\]", str(each))
        }
    return kept


def _without_folder(model: str) -> str:
    return "$model" if Path(ModelName.of(model).base).is_absolute() else model


_QUOTING_ROWS = ("Constant", "Missing", "Unanswered")


def model_card(format: ModelFormat) -> str:
    run, recipe, facts = format.run, recipe_on_its_base(format.run), format.run.facts
    state, manifest = run.state, run.manifest
    header = {"library_name": format.library}
    header |= {"base_model": model_of(recipe)} if facts.model.commit else {}
    stored, how = _STORED[facts.plan.quantization], "with LoRA" if lora_of(recipe) else "in full"
    stored = (
        f"in {facts.model.stored_as}"
        if facts.model.stored_in == facts.plan.quantization
        else stored
    )
    loading = f"{format.usage} {format.of_the_base}" if lora_of(recipe) else format.usage
    done, losses = state.adapter_step, evaluation_change(state)
    score = method_of_run(state).score
    versions = ", ".join(f"{name} {v}" for name, v in facts.host.versions.items() if v)
    commit = facts.model.commit
    base = (
        f"`{model_of(recipe)}` at `{commit}`" if commit else f"A local `{facts.model.architecture}`"
    )
    lines = [
        f"---\n{yaml.safe_dump(header | {'pipeline_tag': 'text-generation'})}---",
        f"# {state.name}",
        f"{base}, tuned {how}, by "
        f"{METHODS[recipe.method].title} on {counted(facts.data.rows, 'row')} for {done:,} of "
        f"{counted(facts.plan.updates, 'step')}. The base's licence applies.",
        f"It continues the run `{manifest.start.run}`." if manifest.start else "",
        f"The evaluation {score} went from {losses[0]:.3f} to {losses[-1]:.3f}." if losses else "",
        *_origin_of_the_answers(format),
        *_scores(state.scored.summary if state.scored else None),
        "## Use",
        loading.format(
            base=f"{stored}, computing in {facts.plan.precision}", auto_class=facts.model.auto_class
        ),
        f"The adapter holds the embeddings of {code(token.text for token in tokens)}. Before it "
        f"is loaded, call `base.resize_token_embeddings({facts.model.vocabulary})`."
        if not format.rounds_weights and (tokens := facts.model.tokenizer_changes.tokens)
        else "",
        "The scores are of answers that were held to the trained labels or schema. Here they are "
        "written freely, and may score lower."
        if state.scored and run.task.is_constrained and not format.constrains
        else "",
        "The tokenizer has the chat template, and `generation_config.json` the stop tokens.",
        f"It learnt behind this system prompt, the template's default:\n\n{_block(system)}"
        if (system := facts.data.system)
        else "",
        "The template offers the tools that it learnt with, unless it is given others."
        if facts.data.tools
        else "",
        "The template has no system turn, so it opens the first user turn with that text."
        if system and facts.data.template.folds_system
        else "",
        f"The template has these options by default:\n\n{_block(json.dumps(options))}"
        if (options := facts.data.template.options)
        else "",
        "## Recipe",
        *_recipe_blocks(stage_recipes(run, without_places)),
        f"## Versions\n\nPython {facts.host.python}, {versions}.",
    ]
    return "\n\n".join(filter(None, lines)) + "\n"


def classifier_card(format: ModelFormat) -> str:
    run, facts = format.run, format.run.facts
    model, state, columns = facts.model, run.state, run.task.joined_columns
    header = {"library_name": format.library, "pipeline_tag": "text-classification"}
    base = (
        f"`{model.name}` at `{model.commit}`" if model.commit else f"A local `{model.architecture}`"
    )
    how = {
        "encoder": f"{base}, tuned with a linear head",
        "frozen": f"{base}, frozen, with a linear head that was fitted",
        "linear": f"{model.architecture}, with a linear head that was fitted",
    }
    pair = 'Give a pair as `{"text": FIRST, "text_pair": SECOND}`.'
    joined = "Write a row as a line `COLUMN: TEXT` for each column that is not empty."
    lines = [
        f"---\n{yaml.safe_dump(header | ({'base_model': model.name} if model.commit else {}))}---",
        f"# {state.name}",
        f"{how[model.kind]} on {counted(facts.data.rows, 'row')}. The base's licence applies.",
        *_origin_of_the_answers(format),
        *_scores(state.scored.summary if state.scored else None),
        "## Use",
        f"{format.usage.rstrip('.')}.",
        "" if format.has_columns else facts.data.reading,
        "" if format.has_columns or not columns else pair if len(columns) == 2 else joined,
        "## Recipe",
        *_recipe_blocks(stage_recipes(run, without_places)),
    ]
    return "\n\n".join(filter(None, lines)) + "\n"


def _origin_of_the_answers(format: ModelFormat) -> list[str]:
    run, teacher = format.run, format.run.recipe.teacher
    if not (teacher or run.recipe.corrections):
        return []
    by = Counter(row.get("by") for row in training_rows(run.folder, run.facts))
    parts = [f"{by[None]:,} are the table's own"] if by[None] else []
    if teacher and by["teacher"]:
        is_private = teacher.kind == "function" or folder_of(name := teacher.model.label)
        who = "a model or function of the user's" if is_private else f"`{name}`"
        parts.insert(0, f"{by['teacher']:,} are model-labelled, by {who}")
    parts += [f"{by['person']:,} come from corrections"] if by["person"] else []
    return [f"Of the {counted(by.total(), 'training answer')}, {'; '.join(parts)}."]


def _scores(summary: Summary | None) -> list[str]:
    if not summary:
        return []
    sides = summary.scores
    rows = [
        [name, *(f"{own[name].value:.3g}" for own in sides.values())] for name in sides["tuned"]
    ]
    lines = [["Metric", *map(str.capitalize, sides)], ["---"] * (len(sides) + 1), *rows]
    shown = (each for each in summary.remarks if each[0] not in _QUOTING_ROWS)
    remarks = "".join(f" {label}: {text}." for label, text in shown)
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return [table, f"On {counted(summary.rows, 'evaluation row')}.{remarks}"]


def _recipe_blocks(stages: list[tuple[str, str]]) -> list[str]:
    if len(stages) == 1:
        return [_block(stages[0][1])]
    cells = [_block(f"%%finetune {name}\n{text}") for name, text in stages]
    return [f"It was trained in {len(stages)} stages, each a cell of its own.", *cells]


def _block(text: str) -> str:
    """Indented, since no text can close that as it could a fence."""
    return "\n".join(f"    {line}" for line in text.splitlines())
