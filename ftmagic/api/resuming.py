"""`run.resume()`: going on from the run's folder, with no cell at hand."""

from ftmagic.data.snapshot import digest_of_rows, refuse_missing_rows
from ftmagic.host.storage import survey_storage
from ftmagic.host.survey import survey_host
from ftmagic.messages import FtmagicError, code
from ftmagic.preflight.panel import first_notes, preflight_of
from ftmagic.recipe.derived import code_under, model_of
from ftmagic.recipe.recipe import Recipe, join_keys
from ftmagic.recipe.values import CODE_KEYS
from ftmagic.records.events import RunState
from ftmagic.records.facts import Facts
from ftmagic.runs.base import model_as_asked
from ftmagic.runs.held_model import release_held_model
from ftmagic.runs.identity import changed_values, is_run_of
from ftmagic.runs.index import remember_output
from ftmagic.runs.launch import distributor_for, with_its_devices
from ftmagic.runs.start import Submission, resume_run
from ftmagic.runs.user_code import Contents, PackedCode, digest_of_template, pack_code
from ftmagic.runs.watch import Watch


def resumed(watch: Watch, *, background: bool) -> Watch:
    """The run, resumed. One that is running or has finished stays as it is."""
    if watch.state.status in ("running", "finished"):
        return watch
    begun = watch.request.preflight.facts
    folder, host, sources = watch.folder, survey_host(), begun.sources
    output, model = folder.path.parent.parent, model_as_asked(watch)
    recipe = join_keys(watch.manifest.experiment | {"model": model}, watch.request.execution)
    refuse_missing_rows(folder, sources)
    if not folder.has_its_start():
        raise folder.damaged("the adapter that it continues is missing")
    own_code = _its_code(watch, recipe)
    recipe = with_its_devices(recipe.model_copy(update={"output": str(output)}), host, "train")
    distributor = distributor_for(recipe, host) if recipe.launcher != "local" else None
    here = {"host": host, "storage": survey_storage(output, host.runtime.name)}
    facts = Facts(**here, sources=sources, teaching=begun.teaching, correcting=begun.correcting)
    state = RunState(watch.manifest.name, "train", model_of(recipe), preflight_of(recipe, facts))
    state.notes = first_notes(recipe, facts, background=background)
    release_held_model()
    remember_output(output)
    order = Submission(
        recipe, None, "train", output, False, background, None, own_code, distributor
    )
    return resume_run(order, watch, state)


def _its_code(watch: Watch, recipe: Recipe) -> PackedCode:
    """A run keeps no code, so that must still be in the files that its recipe names."""
    labels = [each.label for key in CODE_KEYS for each in code_under(recipe, key)]
    if variables := [label for label in labels if label.startswith("$")]:
        raise FtmagicError(
            f"This run uses {code(variables)} of its notebook, and a run's folder keeps no code.",
            "Run its cell, with `output` set to where the run now lies.",
        )
    packed, folder = pack_code(recipe), watch.folder
    if labels:
        contents = Contents(digest_of_rows(folder), packed, digest_of_template(recipe, folder))
        is_same = is_run_of(folder, recipe, contents, watch.manifest.start)
        if not is_same or changed_values(folder, packed):
            message = f"The code of {code(labels, 'or')} has changed since this run began."
            raise FtmagicError(message, "Put it back, or train a new run from the recipe.")
    return packed
