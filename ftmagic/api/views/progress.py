"""What is shown while a run trains and once it has ended, with its sweep and its next steps."""

import json
import re
import shlex
import time
from itertools import starmap
from pathlib import Path
from typing import Any, Literal

from ftmagic.api.views.blocks import (
    Bar,
    Code,
    Figures,
    Part,
    Plot,
    Rows,
    Table,
    Verbatim,
    Verdict,
    shares,
)
from ftmagic.api.views.chart import (
    Chart,
    Curve,
    build_chart,
    evaluation_curve,
    means,
    training_curve,
)
from ftmagic.api.views.ladder import (
    choice_words,
    choosing_verdict,
    had_a_contest,
    ladder_chart,
    ladder_table,
    left_out,
)
from ftmagic.api.views.rendering import View, verdict_text
from ftmagic.api.views.scores import figure, scores_table, scores_verdict
from ftmagic.host.survey import current_shell
from ftmagic.messages import counted, duration, shortened, size
from ftmagic.methods import method_of_run
from ftmagic.recipe.writing import write_value
from ftmagic.records.events import (
    Candidate,
    Evaluated,
    Figure,
    RunState,
    loss_of_source,
    ranked,
    score_of,
)
from ftmagic.runs.index import address_of

STYLES = 6
"""The styles of curves, as many as there are dashes to tell curves apart by."""

_ROWS_TO_PROVE = 100
_EXPORT = "a model that needs no ftmagic"

_SKETCH_BARS = 40
_PAUSES = {"evaluating": "scoring the evaluation set", "checkpointing": "saving a checkpoint"}

Control = Literal["interrupt", "button", "none"]
"""How the reader stops what is shown. With none, this is a snapshot that no one redraws."""


def candidate_label(candidate: Candidate) -> str:
    return ", ".join(f"{key}: {write_value(each, key)}" for key, each in candidate.keys.items())


def sweep_chart(state: RunState) -> Chart | None:
    return build_chart(
        [
            Curve(candidate_label(each), index % STYLES, each.curve, dots=each.curve[-1:])
            for index, each in enumerate(state.candidates.values())
        ]
    )


def sweep_table(state: RunState) -> Table | None:
    if not (candidates := list(state.candidates.values())):
        return None
    metric, rounds = method_of_run(state).judged_by, max(len(each.rounds) for each in candidates)

    def end(point: Evaluated) -> str:
        guessing = ", guessing" if point.plateau is not None else ""
        return f"{score_of(point, metric):.3f} after {counted(point.step, 'step')}{guessing}"

    def row(each: Candidate) -> list[str]:
        ends = list(map(end, each.rounds))
        status = "waiting" if each.status == "training" and state.ended else each.status
        values = [write_value(value, key) for key, value in each.keys.items()]
        return [*values, *ends, *[""] * (rounds - len(ends)), duration(each.seconds), status]

    headings = [*candidates[0].keys, *(f"Round {n + 1}" for n in range(rounds)), "Time", "Outcome"]
    title = f"The sweep: the evaluation {metric} of short runs"
    return Table(headings, list(map(row, candidates)), title=title)


_SCORE_REMARKS = ("Rows", "Agreement", "Speed", "Constant", "Passed over")


def next_steps(state: RunState, folder: Path) -> list[tuple[str, str]]:
    """Each line of code, and what it does."""
    shell, address = current_shell(), address_of(folder)
    command, word = "%finetune" if shell else "ftmagic", shlex.quote(address)
    variable = _variable_holding(folder, shell.user_ns, state.name) if shell else None
    run = variable or f"ftmagic.open_run({json.dumps(address, ensure_ascii=False)})"
    if not state.ended:
        steps = [
            (f"{command} attach {word}", "see how it stands now, or how it ended"),
            (f"{command} stop {word}", "save a checkpoint and stop"),
        ]
        if shell:
            steps.append((f"{run}.wait()", "in a job: wait, and raise if it fails"))
        return steps
    if not state.ended.adapter:
        return []
    if not shell:
        format = "mlflow ./FOLDER" if state.facts.is_classifier else "merged FOLDER"
        return [(f"ftmagic export {word} {format}", _EXPORT)]
    scores = (
        [(f"{run}.scores", "where it goes wrong")] if state.scored or state.lacks_scores else []
    )
    if (facts := state.trained) and facts.teaching:
        scores.append((f"{run}.review()", "put doubtful answers right, and label a random sample"))
    summary = state.scored and state.scored.summary
    if summary and summary.answers in ("label", "tags", "json") and summary.rows >= _ROWS_TO_PROVE:
        scores.append(
            (f"{run}.threshold(accuracy=0.95)", "answer only the rows that it is sure of")
        )
    if facts and facts.is_classifier:
        return [
            *scores,
            (f'{run}.evaluate("unseen.csv")', "scores on other rows"),
            (f"{run}.predict(table)", "the table's rows, each with a prediction"),
            (f"%finetune export {word} mlflow ./my-model", _EXPORT),
        ]
    return [
        *scores,
        (f'{run}.evaluate("unseen.csv")', "scores on other rows, beside the base's"),
        (f"{run}.compare()", "answers before and after, side by side"),
        (f"{run}.predict(table)", "the table's rows, each with a prediction"),
        (f'{run}.generate(["your prompt"])', f"or %finetune chat {word}"),
        # By its id, since this output stays in the notebook when a later cell takes the variable.
        (f"%finetune export {word} merged my-model", _EXPORT),
    ]


def _variable_holding(folder: Path, variables: dict[str, Any], preferred: str) -> str | None:
    names = [
        name
        for name, value in list(variables.items())
        if not name.startswith("_")
        and (type(value).__module__, type(value).__name__) == ("ftmagic.api.run", "Run")
        and value.path == folder
        and not value._is_deleted  # noqa: SLF001  # `status` would read events from this thread
    ]
    return preferred if preferred in names else next(iter(names), None)


def progress_view(state: RunState, folder: Path, control: Control = "none") -> View:
    adapter, total, score = (
        state.ended and state.ended.adapter,
        _total(state),
        method_of_run(state).score,
    )
    verdict, is_live = _verdict(state, total, control), control != "none" and not state.ended
    if not state.ended and not is_live:
        sentence = f"In the background, as of {_clock(state)}. {verdict.sentence}"
        verdict = Verdict("quiet", "Snapshot", sentence)
    training = training_curve(state.steps, score)
    sketched = shares([loss for _, loss in means(training.line, _SKETCH_BARS)])
    sketch = "".join(Bar(share).glyph for share in sketched)
    chart = build_chart([training, evaluation_curve(state.held_out, score)], total)
    rows: list[tuple[str, Part | list[Part]]] = [*_remarks(state, folder, is_live)]
    rows += left_out(state)
    if adapter:
        rows.append(
            ("Folder" if state.facts.is_classifier else "Adapter", Code(str(folder / adapter)))
        )
    if not is_live and (steps := next_steps(state, folder)):
        rows.append(("Next", [*starmap(Code, steps)]))
    summary = state.scored.summary if state.scored else None
    return View(
        verdict,
        *((scores_verdict(summary), scores_table(summary)) if summary else ()),
        ladder_table(state),
        ladder_chart(state),
        sweep_table(state),
        Figures(_figures(state)),
        Plot(f"{score.capitalize()} by step", chart, sketch) if chart else None,
        *starmap(Plot, _more_charts(state, total)),
        Rows(rows),
    )


def progress_line(state: RunState) -> str:
    """The progress in one line, for a log."""
    figures = (f"{each.label.lower()} {each.value}" for each in _figures(state))
    verdict = verdict_text(_verdict(state, _total(state), "interrupt"))
    return " · ".join((verdict, *figures, *(each.message for each in state.notices)))


def _total(state: RunState) -> int:
    return plan.updates if (plan := (state.trained or state.facts).plan) else 0


def _more_charts(state: RunState, total: int) -> list[tuple[str, Chart]]:
    charts, method = {}, method_of_run(state)
    if (scoring := (state.trained or state.facts).scoring) and scoring.metric != method.score:
        trained = [each for each in state.held_out if each.step]
        curve = evaluation_curve(trained, scoring.metric)
        charts[f"Evaluation {scoring.metric} by step"] = build_chart([curve], total, from_zero=True)
    charts[f"The candidates' training {method.score} by step"] = sweep_chart(state)
    return [(title, chart) for title, chart in charts.items() if chart]


def _sweeping(state: RunState) -> Verdict:
    tried, stage = (
        [each for each in state.candidates.values() if each.status == "training"],
        state.stage,
    )
    if state.status == "stopped":
        return Verdict("warning", "Stopped", "During the sweep. Run its cell again to resume.")
    if not tried:
        return Verdict("busy", "Sweeping", "Making the next run ready…")
    share = stage.done / stage.total if stage.name == "sweeping" and stage.total else None
    which = (
        f"Round {len(tried[0].rounds) + 1}, candidate {tried[0].number} of {len(state.candidates)}"
    )
    return Verdict("busy", "Sweeping", f"{which}: `{candidate_label(tried[0])}`", share)


def _verdict(state: RunState, total: int, control: Control) -> Verdict:
    steps = state.steps
    done, seconds = (steps[-1].step, steps[-1].seconds) if steps else (0, 0.0)
    where = f"step {done:,} of {total:,}"
    if state.status == "finished" and had_a_contest(state):
        tried = [each for each in state.rungs.values() if each.seconds]
        spent = duration(sum(each.seconds for each in tried))
        return Verdict("ok", "Finished", f"Tried {counted(len(tried), 'model')} in {spent}.")
    if state.is_choosing and not (state.ended and state.errors):
        return choosing_verdict(state)
    if state.facts.is_classifier and state.training_began and not (total or state.errors):
        if state.status == "running":
            return Verdict("busy", "Fitting", "Fitting the head, and scoring it…")
        if state.status == "finished":
            return Verdict("ok", "Finished", "The head is fitted.")
    if state.status == "finished":
        early = f" It stopped early, with {total - done:,} to go." if 0 < done < total else ""
        return Verdict("ok", "Finished", f"{counted(done, 'step')} in {duration(seconds)}.{early}")
    if state.candidates and not steps and not state.errors and state.stage.name != "training":
        return _sweeping(state)
    if state.ended and state.errors and not total and state.trained:
        return Verdict("error", "Failed", state.errors[0].message)
    if state.ended and not state.trained:
        word = state.status.capitalize()
        return Verdict("error" if state.errors else "quiet", word, "Nothing was trained.")
    if state.ended and state.status == "stopped":
        cure = "Run its `%%finetune` cell again to resume."
        if state.adapter_step < done or not state.ended.adapter:
            cure = (
                f"The last save is of step {state.adapter_step:,}. {cure}"
                if state.ended.adapter
                else "Nothing was saved."
            )
        return Verdict("warning", "Stopped", f"After {where}. {cure}")
    if state.ended:
        return Verdict("error", "Failed", f"After {where}: {state.errors[0].message}")
    if not state.training_began:
        return Verdict("busy", "Checking", "Training starts once the checks have passed.")
    share = done / total if total else None
    if state.is_stopping:
        unsaved = counted(done - (state.saved_step or 0), "unsaved step")
        again = (
            f" Interrupt again to stop at once, and lose {unsaved}."
            if control == "interrupt"
            else ""
        )
        return Verdict("busy", "Stopping", f"Finishing this step, then saving.{again}", share)
    if state.stage.name == "saving":
        return Verdict("busy", "Saving", "Writing the weights…", share)
    if state.stage.name == "answering":
        return Verdict("busy", "Scoring", "The model is saved. Taking its scores…", share)
    parts = [where.capitalize()]
    if rates := _rates(state):
        parts.append(f"about {duration((total - done) / rates[0])} left")
    parts += filter(None, [_PAUSES.get(state.stage.name)])
    return Verdict("busy", "Training", " · ".join(parts), share)


def _clock(state: RunState) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(state.heard_at))


def _rates(state: RunState) -> tuple[float, float] | None:
    """Steps and tokens a second, from this attempt's first step on, so without the warm-up."""
    taken = state.last_step - (state.began_after or 0)
    if not 2 <= taken <= len(state.steps):
        return None
    since, last = state.steps[-taken], state.steps[-1]
    elapsed = max(last.seconds - since.seconds, 1e-9)
    return (last.step - since.step) / elapsed, (last.tokens - since.tokens) / elapsed


def _figures(state: RunState) -> list[Figure]:
    figures, score = [], method_of_run(state).score
    kept = [each for each in state.held_out if each.step <= (state.kept_step or state.last_step)]
    for label, series in (
        (score.capitalize(), state.steps),
        (f"Evaluation {score}", kept),
    ):
        if series:
            first, now = score_of(series[0], score), score_of(series[-1], score)
            detail = (
                (f"from {first:.3f}" if len(series) > 1 else "")
                if series[-1].step
                else "before training"
            )
            figures.append(Figure(label, f"{now:.3f}", detail))
    scoring = (state.trained or state.facts).scoring
    if scoring and scoring.metric != score and (points := ranked(kept, scoring.metric)):
        latest, best = max(points, key=lambda each: each.step), points[0]
        shown = [figure(each.metrics[scoring.metric], scoring.is_share) for each in (latest, best)]
        detail = f"best {shown[1]}, at step {best.step:,}" if best is not latest else ""
        figures.append(Figure(f"Evaluation {scoring.metric}", shown[0], detail))
    for number, source in enumerate(state.facts.sources if kept else (), 1):
        first, now = (score_of(kept[at], loss_of_source(number)) for at in (0, -1))
        if first is not None and now is not None:
            detail = f"of {shortened(source.name, 24)}, from {first:.3f}"
            figures.append(Figure("Evaluation loss", f"{now:.3f}", detail))
    if not state.steps:
        return figures
    last, facts = state.steps[-1], state.trained or state.facts
    figures += method_of_run(state).figures(last.metrics)
    if rates := _rates(state):
        figures.append(Figure("Speed", f"{rates[1]:,.0f} tokens/s", f"at epoch {last.epoch:.2f}"))
    if last.memory_bytes and facts.plan:
        limit = f"of {size(facts.plan.memory.limit_bytes)}"
        # The limit is on tensors, and only CUDA counts those as a run goes.
        detail = limit if facts.plan.device.startswith("cuda") else "the whole process"
        figures.append(Figure("Memory", size(last.memory_bytes), detail))
    if state.saved_step and state.status != "finished":
        ago = f"{duration(state.heard_at - state.saved_at)} ago" if not state.ended else ""
        figures.append(Figure("Last save", f"step {state.saved_step:,}", ago))
    elif not state.ended:
        every = state.execution.get("save_every", "")
        due = (
            counted(every, "step")
            if isinstance(every, int)
            else re.sub(r"(?<=\d)(?=[a-z])", " ", every)
        )
        figures.append(Figure("Last save", "none yet", f"every {due}" if due else ""))
    return figures


def _remarks(state: RunState, folder: Path, is_live: bool) -> list[tuple[str, Part]]:
    remarks: list[tuple[str, Part]] = [("Warning", notice.message) for notice in state.notices]
    if state.status == "finished" and state.ended:
        remarks += [("Warning", each.message) for each in state.ended.failures]
    if choice := choice_words(state):
        remarks.append(("Model", choice))
    if winner := state.winner:
        is_tied = any(each.plateau is not None for each in winner.rounds[-1:])
        why = ". The leaders were still only guessing, so the one nearest the default rate won"
        remarks.append(("Winner", f"`{candidate_label(winner)}`{why if is_tied else ''}"))
    if (
        (scoring := (state.trained or state.facts).scoring)
        and scoring.keeps_best
        and state.kept_step
    ):
        which = "the last and " if state.kept_step == state.last_step else ""
        by = f"{which}the best by the evaluation {scoring.metric}"
        if which and state.facts.is_classifier:
            by = "the last, since no earlier one was clearly better"
        remarks.append(("Kept", f"step {state.kept_step:,}, {by}"))
    if state.scored:
        remarks += [it for it in state.scored.summary.remarks if it[0] in _SCORE_REMARKS]
    elif state.lacks_scores:
        remarks.append(
            ("Scores", "not taken yet. Running the cell again, or `.scores`, takes them.")
        )
    if samples := state.samples:
        best, worst = samples.completions
        remarks.append(("Prompt", Verbatim(best.prompt)))
        for label, each in (("Best", best), ("Worst", worst)):
            remarks.append((label, Verbatim(f"{each.reward:.3g}: {each.text}")))
    if not state.ended and is_live:  # a kernel that dies leaves its last drawing behind
        remarks.append(("As of", _clock(state)))
    if state.was_found:
        remarks.append(("Not new", "This recipe's run already existed. `--fresh` starts another."))
    if state.began_after:
        remarks.append(("Resumed", f"after step {state.began_after:,}"))
    trackers = state.execution.get("tracking"), state.execution.get("trainer", {}).get("report_to")
    if "tensorboard" in str(trackers):
        remarks.append(("TensorBoard", f"`tensorboard --logdir {shlex.quote(str(folder))}`"))
    if tracking := state.tracking:
        remarks.append(("MLflow", f"{tracking.message} {tracking.evidence}".strip()))
    return remarks
