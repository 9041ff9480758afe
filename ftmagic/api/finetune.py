"""`plan`, `check` and `train`: one flow, stopped at three points."""

import re
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ftmagic.api.own_code import check_host, check_trainer, is_trainer
from ftmagic.api.reports import Report, failure_report
from ftmagic.api.run import Interrupted, Run, RunError
from ftmagic.api.tracked import Tracked
from ftmagic.api.views.front_end import view_for_here
from ftmagic.api.views.live import LiveView
from ftmagic.data.snapshot import OfAnotherMethod
from ftmagic.host.storage import default_output, survey_storage
from ftmagic.host.survey import survey_host
from ftmagic.messages import DataError, FtmagicError
from ftmagic.preflight.panel import explained_by_notes, first_notes, preflight_of
from ftmagic.preflight.planning.cards import card_named
from ftmagic.recipe.derived import model_of
from ftmagic.recipe.recipe import Recipe, all_mistakes, error_in
from ftmagic.records.events import Ended, Goal, RunState, Stage
from ftmagic.records.facts import Facts
from ftmagic.records.folder import RunFolder
from ftmagic.records.labelling import Teaching
from ftmagic.runs.held_model import release_held_model
from ftmagic.runs.index import remember_output
from ftmagic.runs.launch import distributor_for, with_its_devices
from ftmagic.runs.start import Submission, resolve_parent, resume_run, start_run
from ftmagic.runs.user_code import PackedCode, pack_code
from ftmagic.runs.watch import Watch


def plan(recipe: Recipe, *, gpu: str | None = None) -> Report:
    """Decide everything that can be decided before any weights are downloaded.

    With `gpu`, such as "T4", for that card and not this machine. An error finding does not raise:
    look at `report.ok`.
    """
    return _report(recipe, "plan", gpu)


def check(subject: object = None, *, ignore: Iterable[str] = ()) -> Report:
    """Run the checks and the trial step of a `Recipe` or of any Trainer, but do not train.

    The Trainer then trains as if unchecked. Without an argument, check the host. An error finding
    does not raise: look at `report.ok`.
    """
    ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    if isinstance(subject, Recipe):
        return _report(subject.model_copy(update={"ignore": (*subject.ignore, *ignore)}), "check")
    view = view_for_here(keeps_panel=False)
    if subject is None:
        return check_host(view, ignore)
    if is_trainer(subject):
        return check_trainer(subject, view, ignore=ignore)
    raise FtmagicError(
        f"A `Recipe` or a Trainer can be checked, and this is a {type(subject).__name__}.",
        "Pass the trainer once it is built, not its model or its arguments.",
    )


def train(
    recipe: Recipe, name: str = "run", *, background: bool = False, fresh: bool = False
) -> Run:
    """Show the panel, train, and return the run. Raises `RunError` if it is refused or fails.

    Where the recipe has a run of that name already, that one is shown, joined or resumed, unless
    `fresh` is set. With `background`, this returns at once, and the run outlives this process.
    """
    view = view_for_here(keeps_panel=True)
    run = carry_out(recipe, "train", name, view, background=background, fresh=fresh)
    assert isinstance(run, Run)
    return run


def _report(recipe: Recipe, goal: Goal, gpu: str | None = None) -> Report:
    try:
        report = carry_out(recipe, goal, "run", view_for_here(keeps_panel=False), gpu=gpu)
    except RunError as error:
        report = error.result
    except OfAnotherMethod:  # which raises as any other mistake in a recipe does
        raise
    except DataError as error:
        report = failure_report(error)
    assert isinstance(report, Report)
    return report


def carry_out(
    recipe: Recipe,
    goal: Goal,
    name: str,
    view: LiveView,
    *,
    background: bool = False,
    fresh: bool = False,
    gpu: str | None = None,
    variables: dict[str, object] | None = None,
) -> Run | Report:
    """What the functions, the magic and the CLI share. Its errors carry the `result`.

    In `variables`, `name` is bound to the result, also to one that failed, so that later cells
    cannot go on with an earlier run.
    """
    variables = {} if variables is None else variables
    _refuse_bad_arguments(recipe, name)
    if gpu is not None:
        card_named(gpu)  # which refuses an unknown one before any row is read
    recipe, parent = resolve_parent(recipe)
    release_held_model()
    host = survey_host()
    recipe = with_its_devices(recipe, host, goal)
    if mistakes := all_mistakes(recipe):
        raise error_in(recipe, *mistakes)
    code, uses_spark = pack_code(recipe), recipe.launcher != "local" and goal != "plan"
    distributor = distributor_for(recipe, host) if uses_spark else None
    output = Path(recipe.output or default_output(host.runtime.name)).expanduser().absolute()
    facts = Facts(host=host, storage=survey_storage(output, host.runtime.name))
    waiting = RunState(name, goal, model_of(recipe), preflight_of(recipe, facts))
    waiting.notes = first_notes(recipe, facts, background=background)
    has_answers_to_give = recipe.teacher or recipe.corrections
    answer_rows = partial(_answer_rows, recipe, output, view) if has_answers_to_give else None
    with ExitStack() as stack:
        if goal != "train":
            output = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ftmagic-")))
        order = Submission(
            recipe, parent, goal, output, fresh, background, gpu, code, distributor, answer_rows
        )
        try:
            with explained_by_notes(waiting.notes):
                watch = start_run(order, waiting, view.show)
        except BaseException:
            view.close(waiting)
            raise
        if not watch:
            waiting.apply(Ended(status="failed" if waiting.errors else "finished"))
            view.close(waiting)
            variables[name] = report = Report(waiting)
            if waiting.errors:
                raise RunError(report)
            return report
        if goal == "train":
            remember_output(output)
        tracked = Tracked(watch, recipe.tracking if goal == "train" else "none")
        if goal == "train":  # before the run is shown, since its next steps name the variable
            variables[name] = run = Run(tracked)
            if background and not watch.state.ended:
                tracked.leave(view)
                return run
        if watch.state.was_found and watch.state.lacks_scores:
            _take_lost_scores(watch, code)
        was_running = watch.state.was_found and not watch.state.ended
        interrupted = tracked.follow(view, interrupt_stops=True)
        if was_running and watch.went_silent and not interrupted:
            tracked = Tracked(resume_run(order, watch, waiting), recipe.tracking)
            interrupted = tracked.follow(view, interrupt_stops=True)
    state = tracked.watch.state
    variables[name] = result = Run(tracked) if goal == "train" else Report(state)
    if interrupted or state.status == "stopped":
        raise Interrupted(result)
    if state.errors:
        raise RunError(result)
    return result


def _answer_rows(
    recipe: Recipe, output: Path, view: LiveView, staged: RunFolder, state: RunState
) -> bool:
    from ftmagic.labelling.answering import answer_rows  # which imports scikit-learn

    def know(**facts: object) -> None:
        state.apply(preflight_of(recipe, state.facts.model_copy(update=facts)))

    def tell(teaching: Teaching, done: int, total: int) -> None:
        if not done:
            know(teaching=teaching)
        state.apply(Stage(name="teaching", done=done, total=total))
        view.show(state)

    goal = "plan" if state.errors else state.goal  # no teacher is paid for a run that is refused
    know(**answer_rows(recipe, goal, output, staged, state.facts.sources, tell))
    return not ((teaching := state.facts.teaching) and teaching.to_ask)


def _take_lost_scores(watch: Watch, code: PackedCode) -> None:
    from ftmagic.api.evaluating import closing_scores  # which imports scikit-learn

    try:
        closing_scores(watch, code)
    except FtmagicError as error:  # the run is finished all the same
        told = {"id": "scoring-failed", "level": "warning"}
        watch.state.notes.append(error.findings[0].model_copy(update=told))
    release_held_model()


def _refuse_bad_arguments(recipe: object, name: str) -> None:
    if not isinstance(recipe, Recipe):
        raise FtmagicError(
            f"A `Recipe` is needed here, not a {type(recipe).__name__}.",
            "Make one with `Recipe(model=..., data=...)` or `Recipe.from_yaml(text_or_path)`.",
        )
    if not re.fullmatch(r"\w[\w.-]{0,79}", name):
        raise FtmagicError(
            f"`{name}` cannot name a run, because the name is also a folder's.",
            "Use up to 80 letters, digits, `_`, `-` and `.`.",
        )
