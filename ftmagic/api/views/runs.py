"""Several runs at once: as a list, or with their curves overlaid beside their differences."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from ftmagic.api.views.blocks import (
    Plot,
    SideBySide,
    Table,
    Verdict,
)
from ftmagic.api.views.chart import build_chart, overlaid_curve
from ftmagic.api.views.progress import STYLES
from ftmagic.api.views.rendering import Note, View
from ftmagic.api.views.scores import figure
from ftmagic.messages import Finding, counted, duration, shortened, size
from ftmagic.methods import method_of_run
from ftmagic.recipe.writing import write_value
from ftmagic.records.events import RunState, score_of
from ftmagic.records.files import bytes_under
from ftmagic.records.scores import Summary
from ftmagic.runs.history import History

MOST_OVERLAID = STYLES
_SERIES = {"Training": "steps", "Evaluation": "held_out"}

_HEADINGS = ("Run", "Status", "Model", "Steps", "Loss", "Evaluation", "Score", "Size", "Started")
_MOST_SHOWN = 50


def build_overlay(chosen: Sequence[History]) -> View:
    runs = chosen[:MOST_OVERLAID]
    labels = labels_of(runs)
    charts = []
    for score, (title, series) in product(("loss", "reward"), _SERIES.items()):
        curves = [
            overlaid_curve(labels[style], style, getattr(run.state, series), score)
            for style, run in enumerate(runs)
            if method_of_run(run.state).score == score
        ]
        charts += [Plot(f"{title} {score}", chart)] if (chart := build_chart(curves)) else []
    settings = _rows([dict(_settings(run)) for run in runs])
    differing = [row for row in settings if len(set(row[1:])) > 1]
    sentence = f"They differ in {counted(len(differing), 'setting')}." if len(runs) > 1 else ""
    if more := len(chosen) - len(runs):
        sentence += f" At most {MOST_OVERLAID} are overlaid, so {more:,} more are left out."
    if sum(bool(run.state.scored) for run in runs) > 1:
        sentence += (
            " Each is scored on its own rows: `evaluate(against=)` compares two on the same."
        )
    rows = [*differing, *_rows([dict(_outcome(run)) for run in runs])]
    table = Table(["", *(run.folder.label for run in runs)], rows)
    return View(
        Verdict("quiet", counted(len(runs), "run"), sentence.strip()), SideBySide(charts), table
    )


def labels_of(runs: Sequence[History]) -> list[str]:
    """Each run's label, with the experiment's settings that tell it from others of its name."""
    stated = [dict(_stated(run.manifest.experiment)) | dict(_origin(run)) for run in runs]
    names, words = [run.manifest.name for run in runs], []
    for name, own in zip(names, stated, strict=True):
        siblings = [each for other, each in zip(names, stated, strict=True) if other == name]
        differing = [key for key in own if any(each.get(key) != own[key] for each in siblings)]
        # The rows follow from other keys, so they are named only where nothing else differs.
        differing = [key for key in differing if key != "rows"] or differing
        words.append(", ".join(f"{key}: {shortened(own[key], 30)}" for key in differing[:3]))
    return [f"{run.folder.label}\n{each}".strip() for run, each in zip(runs, words, strict=True)]


def held_out_score(state: RunState) -> str:
    """Never that of the untrained model, and with its step unless that is the last."""
    kept = [each for each in state.held_out if each.step == state.kept_step] or state.held_out
    if not kept or not (point := kept[-1]).step:
        return ""
    when = f" at step {point.step:,}" if point.step != state.last_step else ""
    return f"{score_of(point, method_of_run(state).score):.3f}{when}"


def _rows(columns: Sequence[Mapping[str, str]]) -> list[list[str]]:
    keys = dict.fromkeys(key for column in columns for key in column)
    return [[key, *(column.get(key, "–") for column in columns)] for key in keys]


def _settings(run: History) -> Iterator[tuple[str, str]]:
    """The run's settings as asked, and for `auto` with what it came to, since that can differ by
    machine."""
    experiment, execution = run.manifest.experiment, run.request.execution
    keys = experiment | execution | {"trainer": experiment["trainer"] | execution["trainer"]}
    for key, value in _stated(keys):
        setting = run.state.preflight.settings.get(key)
        is_resolved = value == "auto" and setting and setting.planned
        yield key, f"{setting.planned} (auto)" if setting and is_resolved else value
    yield from _origin(run)


def _stated(keys: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{k}", _written(v, key)) for k, v in value.items() if v is not None)
        elif value not in (None, []):
            yield key, _written(value, key)


def _origin(run: History) -> Iterator[tuple[str, str]]:
    if run.manifest.start:
        yield "continues", run.manifest.start.run
    if data := (run.state.trained or run.state.facts).data:
        yield "rows", f"{data.rows:,}, of {counted(data.tokens, 'token')}"


def _written(value: object, key: str) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        stated = ({k: v for k, v in source.items() if v is not None} for source in value)
        return "; ".join(
            " ".join([s.pop("source"), (write_value(s, key) if s else "")]) for s in stated
        )
    return value if isinstance(value, str) else write_value(value, key)


def _outcome(run: History) -> Iterator[tuple[str, str]]:
    state = run.state
    yield "Status", state.status
    if state.steps:
        last = state.steps[-1]
        yield "Trained", f"{counted(last.step, 'step')} in {duration(last.seconds)}"
        yield (
            method_of_run(state).score.capitalize(),
            f"{score_of(last, method_of_run(state).score):.3f}",
        )
    if score := held_out_score(state):
        yield f"Evaluation {method_of_run(state).score}", score
    if summary := state.scored and state.scored.summary:
        main = summary.metric
        yield main, figure(summary.scores["tuned"][main].value, main in summary.shares)


def runs_table(runs: Sequence[History]) -> Table:
    shown, more = runs[:_MOST_SHOWN], len(runs[_MOST_SHOWN:])
    rows = [_row(run, label) for run, label in zip(shown, labels_of(shown), strict=True)]
    return Table(_HEADINGS, rows, f"and {more:,} older" if more else "")


def several_runs(runs: Sequence[History], taken: History, unreadable: Sequence[Finding]) -> Note:
    which = "one that is running" if taken.state.status == "running" else "the latest"
    sentence = f"Taking `{taken.folder.label}`, {which}. For another, write its name with its id."
    count = counted(len(runs) + len(unreadable), "run")
    return Note(Verdict("fixed", f"{count} fit", sentence), unreadable, tables=[runs_table(runs)])


def _main_score(summary: Summary) -> str:
    value = summary.scores["tuned"][summary.metric].value
    return f"{summary.metric} {value:{'.0%' if summary.metric in summary.shares else '.3g'}}"


def _row(run: History, label: str) -> list[str]:
    state, plan = run.state, (run.state.trained or run.state.facts).plan
    unit = " (reward)" if method_of_run(state).score == "reward" else ""
    return [
        label,
        state.status,
        state.chosen.model if state.chosen else state.model,
        f"{state.last_step:,} of {plan.updates:,}" if plan and plan.updates else "",
        f"{score_of(state.steps[-1], method_of_run(state).score):.3f}{unit}" if state.steps else "",
        held_out_score(state),
        _main_score(state.scored.summary) if state.scored else "",
        size(bytes_under(run.folder.path)),
        f"{run.manifest.created.astimezone():%Y-%m-%d %H:%M}",
    ]
