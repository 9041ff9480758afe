"""The candidates of `model: auto` or of a list: as a plan, as they are tried, and the choice."""

from ftmagic.api.views.blocks import Part, Table, Tradeoff, Verdict
from ftmagic.api.views.chart import Dot, Scatter
from ftmagic.api.views.scores import figure
from ftmagic.messages import counted, duration, roughly, size
from ftmagic.records.events import RunState
from ftmagic.records.ladder import LINEAR_MODELS, ModelName, Rung
from ftmagic.records.scores import scale_of

_DOINGS = {"downloading": "downloading", "embedding": "embedding the rows", "fitting": "fitting"}


def short_name(model: str) -> str:
    """As it is written under `model`, without the owner."""
    name = ModelName.of(model)
    return str(ModelName(name.base.rpartition("/")[2], name.is_frozen, name.is_apart))


def _how(rung: Rung) -> str:
    name = ModelName.of(rung.model)
    if name.is_linear:
        return LINEAR_MODELS[name.base]
    if rung.is_decoder:
        return "Tuned decoder"
    return "Frozen embeddings" if name.is_frozen else "Tuned encoder" if rung.parameters else ""


def _score(rung: Rung) -> str:
    return "" if rung.score is None else figure(rung.score, scale_of(rung.metric).is_share)


def _reason(rung: Rung, state: RunState) -> str:
    reason = rung.reason
    for each in state.rungs.values():
        reason = reason.replace(f"`{each.model}`", f"`{short_name(each.model)}`")
    return reason


def had_a_contest(state: RunState) -> bool:
    """Otherwise a decoder was taken, since no classifier fits."""
    return bool(state.rungs) and not (state.chosen and state.chosen.reason)


def planned_ladder(state: RunState) -> Table | None:
    if state.goal == "train" or not had_a_contest(state):
        return None
    rows = [
        [
            short_name(each.model),
            _how(each),
            size(each.download_bytes) if each.download_bytes else "",
            roughly(each.expected_seconds) if each.expected_seconds else "",
            "skip" if each.reason else "may try" if each.needs_lead else "try",
        ]
        for each in state.rungs.values()
    ]
    footer = "Times are estimates from the models' sizes, and leave out the downloads."
    return Table(
        ["Model", "Kind", "Download", "Time", "Plan"], rows, footer, title="The candidates"
    )


def left_out(state: RunState) -> list[tuple[str, list[Part]]]:
    """Why candidates were left out, and in a plan what one that may be tried waits for."""
    lines: list[Part] = []
    for each in state.rungs.values() if had_a_contest(state) else ():
        if each.reason:
            lines.append(f"`{short_name(each.model)}`: {_reason(each, state)}")
        elif each.needs_lead and state.goal != "train":
            names = map(short_name, (each.model, *each.needs_lead))
            lines.append("`{}`, unless `{}` beats `{}`".format(*names))
    return [("Left out", lines)] if lines else []


def ladder_table(state: RunState) -> Table | None:
    if not had_a_contest(state):
        return None
    metric = next((each.metric for each in state.rungs.values() if each.metric), "score")
    rows = [
        [
            short_name(each.model),
            _score(each),
            f"{each.rows_per_second:,.0f}" if each.rows_per_second else "",
            duration(each.seconds) if each.seconds else "",
            "waiting" if each.status == "training" and state.ended else each.status,
        ]
        for each in state.rungs.values()
        if each.status != "skipped"
    ]
    footer = "These scores chose the model. They are of the validation rows."
    if any(each.is_cross_validated for each in state.rungs.values()):
        footer = "These scores chose the model. A linear model is scored by cross-validation."
        if any(it.score is not None and not it.is_cross_validated for it in state.rungs.values()):
            footer += " A tuned model's score is estimated by how it compares with a linear one."
    headings = ["Model", metric, "Rows a second", "Time", "Outcome"]
    return Table(headings, rows, footer, title="The candidates")


def ladder_chart(state: RunState) -> Tradeoff | None:
    dots = [
        Dot(short_name(each.model), each.rows_per_second, each.score, each.status == "won")
        for each in state.rungs.values()
        if each.score is not None and each.rows_per_second
    ]
    if len(dots) < 2:
        return None
    metric = next(each.metric for each in state.rungs.values() if each.metric)
    return Tradeoff(f"{metric} against rows a second", Scatter(dots, scale_of(metric).is_share))


def choosing_verdict(state: RunState) -> Verdict:
    rungs = list(state.rungs.values())
    if state.ended:
        cure = "Run its cell again to resume."
        return Verdict("warning", "Stopped", f"Before a model was chosen. {cure}")
    scored = [each for each in rungs if each.score is not None]
    best = max(scored, key=lambda it: scale_of(it.metric).sign * (it.score or 0), default=None)
    so_far = (
        f" Best so far: `{short_name(best.model)}`, {best.metric} {_score(best)}." if best else ""
    )
    if not (busy := next((each for each in rungs if each.status == "training"), None)):
        return Verdict("busy", "Choosing", f"Making the next candidate ready.{so_far}")
    stage, plan, doing, share = state.stage, state.facts.plan, "", None
    if stage.name in _DOINGS:
        doing, share = f", {_DOINGS[stage.name]}", stage.done / stage.total if stage.total else None
    elif plan and plan.updates and state.steps:
        doing, share = (
            f", step {state.last_step:,} of {plan.updates:,}",
            state.last_step / plan.updates,
        )
    which = f"Candidate {busy.number} of {len(rungs)}, `{short_name(busy.model)}`{doing}."
    return Verdict("busy", "Stopping" if state.is_stopping else "Choosing", which + so_far, share)


def choice_words(state: RunState) -> str | None:
    """Which model won, and why."""
    if not (won := state.chosen):
        return None
    if won.reason:
        return f"`{won.model}`, since {won.reason}"
    scored = [each for each in state.rungs.values() if each.score is not None]
    if len(scored) < 2:
        return f"`{won.model}`, the only candidate that was scored"
    sign = scale_of(won.metric).sign
    is_best = all(sign * ((won.score or 0) - (each.score or 0)) >= 0 for each in scored)
    why = "the best" if is_best else "the cheapest that is about as good as the best"
    return f"`{won.model}`, {why} of {counted(len(scored), 'candidate')}"
