"""What a form starts from: nothing, a table, a recipe or a run."""

import re
from pathlib import Path
from typing import Any

from ftmagic.api.report import Report
from ftmagic.api.run import Run, variable_for
from ftmagic.data.readers.objects import is_table, tables_in
from ftmagic.data.snapshot import read_snapshot
from ftmagic.form.draft import Draft
from ftmagic.recipe.parser import read_recipe_file
from ftmagic.recipe.places import matching_paths, source_kind
from ftmagic.recipe.schema import Recipe, join_keys
from ftmagic.recipe.writing import Variable, read_values
from ftmagic.records.wording import numbered
from ftmagic.runs.index import find_run
from ftmagic.runs.watch import Watch

# A run's own copy of its rows has a column `at`, beside which `text` would be unclear.
_SNAPSHOT_OF_TEXT = {"text": "text"}


def open_draft(subject: str | None, variables: dict[str, Any]) -> Draft:
    name = _free_name("run", variables)
    if not subject:
        newest = next(map(Variable, tables_in(variables)), None)
        return Draft({"data": newest}, name, variables)
    held = variables.get(subject.removeprefix("$"))
    if is_table(held):
        return Draft({"data": Variable(subject.removeprefix("$"))}, name, variables)
    if isinstance(held, Recipe):
        return Draft(_values_of(held, variables), name, variables)
    if re.search(r"\.ya?ml$", subject, re.IGNORECASE):
        text = read_recipe_file(Path(subject))
        return Draft(read_values(re.sub(r"\A%%finetune.*", "", text)), name, variables)
    watch = find_run(held if isinstance(held, Run) else subject)
    name = _free_name(variable_for(watch.manifest.name), variables)
    return Draft(_values_of_run(watch, variables), name, variables)


def _free_name(wanted: str, variables: dict[str, Any]) -> str:
    names = (name.replace("-", "_") for name in numbered(wanted))
    return next(n for n in names if n not in variables or isinstance(variables[n], Run | Report))


def _values_of(recipe: Recipe, variables: dict[str, Any]) -> dict[str, Any]:
    values = recipe.model_dump(mode="json", exclude_defaults=True)
    names = {id(variables[name]): name for name in tables_in(variables)}
    for key, sources in (("data", recipe.data), ("eval_data", recipe.eval_sources)):
        for source, written in zip(sources, values.get(key, ()), strict=False):
            if not isinstance(source.source, str):
                # Rows that no variable holds get a name all the same, which the form then asks for.
                written["source"] = Variable(names.get(id(source.source), "your_rows"))
    return values


def _values_of_run(watch: Watch, variables: dict[str, Any]) -> dict[str, Any]:
    """Where its sources are gone, as after a restart, the run's own copy of them stands in."""
    manifest = watch.manifest
    values = _values_of(join_keys(manifest.experiment, watch.request.execution), variables)
    if manifest.start:
        values["model"] = str(watch.folder.path.parent.parent / manifest.start.run)
    sources = [each for key in ("data", "eval_data") for each in _listed(values.get(key))]
    for each in sources:
        if each["source"].startswith("$"):
            each["source"] = Variable(each["source"][1:])
    if all(_is_there(each["source"], variables) for each in sources):
        return values
    values.pop("columns", None)
    for key, part in (("data", "train"), ("eval_data", "eval")):
        if _listed(values.get(key)):
            values[key] = _snapshot(watch.folder.rows(part))  # type: ignore[arg-type]
    return values


def _listed(value: Any) -> list[dict[str, Any]]:
    return value if isinstance(value, list) else []


def _is_there(source: str | Variable, variables: dict[str, Any]) -> bool:
    if isinstance(source, Variable):
        return is_table(variables.get(source.name))
    return source_kind(source) != "files" or bool(matching_paths(source))


def _snapshot(path: Path) -> dict[str, Any]:
    is_text = "text" in next(read_snapshot(path))
    return {"source": str(path), **({"columns": _SNAPSHOT_OF_TEXT} if is_text else {})}
