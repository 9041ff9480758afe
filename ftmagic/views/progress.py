"""What is said while a run trains, and once it has ended."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ftmagic.records.events import RunState
from ftmagic.records.wording import counted, duration
from ftmagic.views.bars import Bar, shares
from ftmagic.views.panel import Verdict

_CURVE_BARS = 40
_PAUSES = {"evaluating": "scoring the held-out rows", "checkpointing": "saving a checkpoint"}


@dataclass(frozen=True)
class Progress:
    verdict: Verdict
    losses: str
    curve: list[Bar]
    remarks: list[tuple[str, str]]
    adapter: str | None
    next_steps: list[tuple[str, str]]
    """Code, and what it does."""


def build_progress(
    state: RunState, folder: Path, variable: str | None, *, is_live: bool = False
) -> Progress:
    """`variable` is the run's name in a notebook; a shell has none."""
    adapter = state.ended.adapter if state.ended else None
    verdict = _verdict(state)
    if not state.ended and not is_live:
        verdict = Verdict("fixed", "Running", f"In the background. {verdict.sentence}")
    return Progress(
        verdict=verdict,
        losses=_losses(state),
        curve=_curve(state),
        remarks=_remarks(state),
        adapter=str(folder / adapter) if adapter else None,
        next_steps=[] if is_live and not state.ended else _next_steps(state, folder, variable),
    )


def _verdict(state: RunState) -> Verdict:
    steps, plan = state.steps, (state.trained or state.facts).plan
    total = plan.updates if plan else 0
    done, seconds = (steps[-1].step, steps[-1].seconds) if steps else (0, 0.0)
    where = f"update {done:,} of {total:,}"
    if state.status == "finished":
        return Verdict("ok", "Finished", f"{counted(done, 'update')} in {duration(seconds)}.")
    if state.ended and not state.trained:
        word = state.status.capitalize()
        return Verdict("error" if state.errors else "quiet", word, "Nothing was trained.")
    if state.ended and state.status == "stopped":
        return Verdict("warning", "Stopped", f"After {where}. Run the cell again to resume.")
    if state.ended:
        return Verdict("error", "Failed", f"After {where}: {state.errors[0].message}")
    if not state.training_began:
        return Verdict("busy", "Checking", "Training starts once the checks have passed.")
    share = done / total if total else None
    if state.is_stopping:
        sentence = "Finishing this update, then saving. Interrupt again to stop at once."
        return Verdict("busy", "Stopping", sentence, share)
    if state.stage.name == "saving":
        return Verdict("busy", "Saving", "Writing the adapter…", share)
    parts = [where.capitalize()]
    # From this attempt's first update on, which leaves out the opening evaluation and the warm-up.
    if len(timed := steps[state.began_after :]) > 1:
        elapsed = max(seconds - timed[0].seconds, 1e-9)
        parts.append(f"{(timed[-1].tokens - timed[0].tokens) / elapsed:,.0f} tokens/s")
        parts.append(f"about {duration(elapsed / (len(timed) - 1) * (total - done))} left")
    parts += filter(None, [_PAUSES.get(state.stage.name)])
    return Verdict("busy", "Training", " · ".join(parts), share)


def _remarks(state: RunState) -> list[tuple[str, str]]:
    remarks = [("Warning", notice.message) for notice in state.notices]
    if state.was_found:
        remarks.append(("Not new", "This recipe had this run already. `--fresh` starts another."))
    if state.began_after:
        remarks.append(("Resumed", f"after update {state.began_after:,}"))
    if state.saved_step and state.status != "finished":
        remarks.append(("Checkpoint", f"of update {state.saved_step:,}"))
    if tracking := state.tracking:
        remarks.append(("MLflow", f"{tracking.message} {tracking.evidence}".strip()))
    return remarks


def _losses(state: RunState) -> str:
    series = {
        "loss": [step.loss for step in state.steps],
        "held-out loss": [point.loss for point in state.held_out],
    }
    parts = [
        f"{name} {points[0]:.3f}" + (f" → {points[-1]:.3f}" if len(points) > 1 else "")
        for name, points in series.items()
        if points
    ]
    text = " · ".join(parts)
    return text[:1].upper() + text[1:]


def _curve(state: RunState) -> list[Bar]:
    steps = state.steps
    width = max(1, -(-len(steps) // _CURVE_BARS))
    groups = [steps[start : start + width] for start in range(0, len(steps), width)]
    means = [fmean(step.loss for step in group) for group in groups]
    return [
        Bar(share, f"update {group[-1].step:,}: {mean:.3f}")
        for share, mean, group in zip(shares(means), means, groups, strict=True)
    ]


def _next_steps(state: RunState, folder: Path, variable: str | None) -> list[tuple[str, str]]:
    command = "%finetune" if variable else "ftmagic"
    # A notebook's variable holds this very run. In a shell, a name alone means the latest.
    name = state.name if variable else f"{state.name}/{folder.name}"
    if not state.ended:
        waiting = [(f"{variable}.wait()", "in a job: wait, and raise if it fails")]
        return [
            (f"{command} attach {name}", "watch it, also after a restart"),
            (f"{command} stop {name}", "save a checkpoint and stop"),
            *(waiting if variable else ()),
        ]
    if not state.ended.adapter:
        return []
    if variable is None:
        return [(f"ftmagic export {name} merged FOLDER", "a model that needs no ftmagic")]
    return [
        (f"{variable}.compare()", "answers before and after, side by side"),
        (f'{variable}.generate(["your prompt"])', f"or %finetune chat {state.name}"),
        (f'{variable}.export("merged", "my-model")', "a model that needs no ftmagic"),
    ]
