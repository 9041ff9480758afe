"""What a form starts from: nothing, a table, a recipe or a run."""

import re
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftmagic.api.report import Report
from ftmagic.api.run import Run, variable_for
from ftmagic.data.files import file_kind, looks_held_out
from ftmagic.data.readers.objects import is_table, tables_in
from ftmagic.data.snapshot import read_snapshot, write_snapshot
from ftmagic.messages import FtmagicError, numbered
from ftmagic.recipe.derived import code_under, eval_sources
from ftmagic.recipe.parser import read_recipe_file
from ftmagic.recipe.paths import source_kind
from ftmagic.recipe.recipe import Recipe, join_keys
from ftmagic.recipe.rewards import CODE_KEYS
from ftmagic.recipe.writing import Variable, read_values
from ftmagic.records.folder import RunFolder
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.identity import is_run_of
from ftmagic.runs.template_file import digest_of_template
from ftmagic.runs.user_code import Contents, PackedCode, pack_code
from ftmagic.runs.watch import Watch
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.run_arguments import one_run

# A run's own copy of its rows has a column `at`, beside which `text` would be unclear.
_SNAPSHOT_OF_TEXT = {"text": "text"}


def likeliest_table(variables: dict[str, object]) -> Variable | None:
    """The newest, unless its name says that it is held out."""
    return next(map(Variable, sorted(tables_in(variables), key=looks_held_out)), None)


def open_draft(
    subject: str | None,
    variables: dict[str, object],
    taken: Collection[str] = (),
    usual_name: str | None = None,
) -> Draft:
    """`taken` are the names of other forms, and `usual_name` that of the form that it replaces."""

    def free_name(wanted: str, may_replace_a_run: bool) -> str:
        replaceable = Run | Report if may_replace_a_run else Report
        for name in (each.replace("-", "_") for each in numbered(wanted)):
            is_free = name not in variables or isinstance(variables[name], replaceable)
            if is_free and name not in taken:
                return name
            replaceable = Report
        raise AssertionError("the names have no end")

    name = free_name(usual_name or "run", may_replace_a_run=bool(usual_name))
    if not subject:
        return Draft({"data": likeliest_table(variables)}, name, variables)
    held = variables.get(subject.removeprefix("$"))
    if is_table(held):
        return Draft({"data": Variable(subject.removeprefix("$"))}, name, variables)
    if isinstance(held, Recipe):
        return Draft(_values_of(held, variables), name, variables)
    if file_kind(Path(subject)):
        return Draft({"data": subject}, name, variables)
    if re.search(r"\.ya?ml$", subject, re.IGNORECASE):
        text = read_recipe_file(Path(subject))
        if magic := re.match(r"%%finetune *(\w*).*", text):
            name, text = free_name(magic[1], True) if magic[1] else name, text[magic.end() :]
        return Draft(read_values(text), name, variables)
    try:
        watch = one_run(subject, variables)._watch
    except FtmagicError as error:
        fix = (
            "The form opens on a table or a `Recipe` in a variable, a data or YAML file, or a run."
        )
        raise FtmagicError(str(error), fix) from None
    # Under any other name its cell would not find the run.
    name = variable_for(watch.manifest.name)
    is_free = name not in variables or isinstance(variables[name], Run | Report)
    return _draft_of_run(watch, name if is_free else free_name(name, False), variables)


def _values_of(recipe: Recipe, variables: dict[str, object]) -> dict[str, Any]:
    values = recipe.model_dump(mode="json", exclude_defaults=True)
    names = {id(variables[name]): name for name in tables_in(variables)}
    for key, sources in (("data", recipe.data), ("eval_data", eval_sources(recipe))):
        for source, written in zip(sources, _listed(values.get(key)), strict=False):
            if not isinstance(source.source, str):
                name = names.get(id(source.source))
                written["source"] = Variable(name) if name else None  # which the form asks for
    for key in (key for key in CODE_KEYS if isinstance(values.get(key), list)):
        values[key] = [Variable(each[1:]) if each[0] == "$" else each for each in values[key]]
    return values


def _draft_of_run(watch: Watch, name: str, variables: dict[str, object]) -> Draft:
    """Where its sources are gone or have changed, the run's own copy of them stands in."""
    manifest = watch.manifest
    recipe = join_keys(manifest.experiment, watch.request.execution)
    with suppress(FtmagicError):  # the form then shows that its base is gone
        recipe = recipe.model_copy(update={"model": recipe_on_its_base(watch).model})
    values = _values_of(recipe, variables)
    if manifest.start:
        values["model"] = str(watch.folder.path.parent.parent / manifest.start.run)
    for each in (each for key in ("data", "eval_data") for each in _listed(values.get(key))):
        if each["source"].startswith("$"):
            each["source"] = Variable(each["source"][1:])
    if _has_the_runs_rows(draft := Draft(values, name, variables), watch):
        return draft
    values.pop("columns", None)
    for key, part in (("data", "train"), ("eval_data", "eval")):
        if _listed(values.get(key)):
            values[key] = _snapshot(watch.folder.rows(part))  # type: ignore[arg-type]
    draft = Draft(values, name, variables)
    draft.remark_on_source(
        "This is the run's own copy of its rows. Their source is gone, has changed, or is remote."
    )
    return draft


def _has_the_runs_rows(draft: Draft, watch: Watch) -> bool:
    """Tables and Hub data sets are not fetched to find out."""
    with suppress(FtmagicError), tempfile.TemporaryDirectory() as local:
        recipe = draft.read()
        sources = (each.source for each in (*recipe.data, *eval_sources(recipe)))
        if all(not isinstance(each, str) or source_kind(each) == "files" for each in sources):
            digest = write_snapshot(recipe, RunFolder(Path(local)), lambda rows: None)[1]
            is_at_hand = all(each.function for k in CODE_KEYS for each in code_under(recipe, k))
            template = digest_of_template(recipe, watch.folder)
            contents = Contents(digest, pack_code(recipe) if is_at_hand else PackedCode(), template)
            asked = join_keys(watch.manifest.experiment, watch.request.execution)
            asked = asked.model_copy(update={"model": recipe_on_its_base(watch).model})
            return is_run_of(watch.folder, asked, contents, watch.manifest.start)
    return False


def _listed(value: object) -> list[dict[str, Any]]:
    return value if isinstance(value, list) else []


def _snapshot(path: Path) -> dict[str, Any]:
    is_text = "text" in next(read_snapshot(path))
    return {"source": str(path), **({"columns": _SNAPSHOT_OF_TEXT} if is_text else {})}
