"""`Recipe`: reading one from arguments or YAML, and storing it with a run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    PrivateAttr,
    ValidationError,
)

from ftmagic.messages import Finding, RecipeError, recipe_error
from ftmagic.recipe.derived import code_under, contradictions, eval_sources
from ftmagic.recipe.mistakes import explain, key_of, locate
from ftmagic.recipe.parser import parse, read_recipe_file
from ftmagic.recipe.schema import RecipeKeys
from ftmagic.recipe.sources import Sources, missing_paths
from ftmagic.recipe.trainer_keys import EXECUTION_FIELDS, INERT_FIELDS
from ftmagic.recipe.values import CODE_KEYS, combinations
from ftmagic.records.data import HARMFUL_FAULTS, Fault
from ftmagic.records.folder import with_keys


class Recipe(RecipeKeys):
    """What to train, on what, and how. Only `data` is required.

    Raises `RecipeError` with every mistake at once.
    """

    _lines: dict[str, int] = PrivateAttr(default_factory=dict)
    _notes: list[Finding] = PrivateAttr(default_factory=list)

    def __init__(self, /, **keys: object) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise recipe_error(explain(error, Recipe, keys)) from None

    @classmethod
    def from_yaml(
        cls,
        text_or_path: str | os.PathLike[str],
        variables: Mapping[str, object] | None = None,
    ) -> Self:
        """Read a recipe from YAML text or a file. A whole value `$name` is `variables[name]`."""
        text = os.fspath(text_or_path)
        if isinstance(text_or_path, os.PathLike) or ("\n" not in text and ": " not in text):
            text = read_recipe_file(Path(text))
        parsed = parse(text, variables or {})
        mistakes = missing_paths(parsed.values, parsed.quoted_variables)
        try:
            recipe = cls(**parsed.values)
        except RecipeError as error:
            mistakes += error.findings
        else:
            mistakes += all_mistakes(recipe)
        located = locate(mistakes, parsed.lines, parsed.unresolved)
        if mistakes := [*parsed.mistakes, *parsed.open_values, *located]:
            lines = {each.line for each in mistakes}
            raise recipe_error([*mistakes, *(cut for cut in parsed.cuts if cut.line in lines)])
        recipe._lines, recipe._notes = parsed.lines, parsed.cuts
        for source in (*recipe.data, *eval_sources(recipe), *recipe.corrections):
            source.name_after(parsed.variable_names.get(id(source.source)))
        functions = [each for key in CODE_KEYS for each in code_under(recipe, key)]
        for named in functions + ([recipe.teacher.model] if recipe.teacher else []):
            if named.function:
                named.label = parsed.variable_names.get(id(named.function), named.label)
        return recipe


class PartialRecipe(Recipe):
    """Some of a recipe's keys, checked as in a whole one: to read rows, or to load a model."""

    data: Annotated[Sources, key_of(Recipe.model_fields["data"])] = ()


def notes_of(recipe: Recipe) -> list[Finding]:
    """Warnings about the text that it was read from."""
    return list(recipe._notes)


def lines_of(recipe: Recipe) -> dict[str, int]:
    return recipe._lines


def error_in(recipe: Recipe, *mistakes: Finding) -> RecipeError:
    """The error that names each mistake with its line in the recipe."""
    return recipe_error(locate([*mistakes], lines_of(recipe)))


def split_keys(recipe: Recipe) -> tuple[dict[str, Any], dict[str, Any]]:
    """The recipe as plain data, in two parts: its experiment keys and its execution keys."""
    experiment: dict[str, Any] = {}
    execution: dict[str, Any] = {}
    for name, value in recipe.model_dump(mode="json").items():
        is_experiment = key_of(Recipe.model_fields[name]).kind == "experiment"
        (experiment if is_experiment else execution)[name] = value
    fields = experiment["trainer"]
    names = (name for name in (*EXECUTION_FIELDS, *INERT_FIELDS) if name in fields)
    execution["trainer"] = {name: fields.pop(name) for name in names}
    return experiment, execution


def join_keys(experiment: dict[str, Any], execution: dict[str, object]) -> Recipe:
    trainer = experiment["trainer"] | execution["trainer"]
    return Recipe(**experiment | execution | {"trainer": trainer})


def faults_left_out(recipe: Recipe) -> set[Fault]:
    """The faults for which a row is not used, unless `ignore` lists the finding."""
    return {fault for fault, id in HARMFUL_FAULTS.items() if id not in recipe.ignore}


def varied(recipe: Recipe, keys: Mapping[str, object]) -> Recipe:
    """The recipe with a sweep's candidate in place.

    Raises `RecipeError` where that is no recipe.
    """
    changed = with_keys(recipe.model_dump(include={"lora", "trainer"}), keys)
    read = PartialRecipe(**changed)
    return recipe.model_copy(update={name: getattr(read, name) for name in changed})


def all_mistakes(recipe: Recipe) -> list[Finding]:
    """The mistakes of keys that cannot hold together, also in any of a sweep's candidates."""
    if (mistakes := contradictions(recipe)) or not isinstance(recipe.sweep, dict):
        return mistakes
    for keys in combinations(recipe.sweep):
        try:
            mistakes = contradictions(varied(recipe, keys))
        except RecipeError as error:
            mistakes = error.findings
        if mistakes:
            break
    return [
        each.model_copy(update={"key": "sweep", "message": f"In `sweep`: {each.message}"})
        for each in mistakes
    ]
