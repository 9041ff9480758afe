"""What is said while a run trains, and once it has ended."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ftmagic.records.events import RunState
from ftmagic.records.wording import counted, duration
from ftmagic.views.bars import Bar, shares
from ftmagic.views.panel import Verdict

_CURVE_BARS = 40


@dataclass(frozen=True)
class Progress:
    verdict: Verdict
    losses: str
    curve: list[Bar]
    adapter: str | None
    next_steps: list[tuple[str, str]]
    """Code, and what it does."""


def build_progress(state: RunState, folder: Path, variable: str | None) -> Progress:
    """`variable` is the run's name in a notebook; a shell has none."""
    adapter = state.ended.adapter if state.ended else None
    return Progress(
        verdict=_verdict(state),
        losses=_losses(state),
        curve=_curve(state),
        adapter=str(folder / adapter) if adapter else None,
        next_steps=_next_steps(state, variable) if adapter else [],
    )


def _verdict(state: RunState) -> Verdict:
    steps, total = state.steps, state.facts.plan.updates if state.facts.plan else 0
    done, seconds = (steps[-1].step, steps[-1].seconds) if steps else (0, 0.0)
    where = f"update {done:,} of {total:,}"
    if state.status == "finished":
        return Verdict("ok", "Finished", f"{counted(done, 'update')} in {duration(seconds)}.")
    if state.ended and not state.training_began:
        word = state.status.capitalize()
        return Verdict("error" if state.errors else "quiet", word, "Nothing was trained.")
    if state.ended and state.status == "stopped":
        saved = "The adapter so far is saved." if state.ended.adapter else "No adapter was saved."
        return Verdict("warning", "Stopped", f"Interrupted after {where}. {saved}")
    if state.ended:
        return Verdict("error", "Failed", f"After {where}: {state.errors[0].message}")
    share = done / total if total else None
    if state.stage.name == "stopping":
        sentence = "Finishing this update, then saving. Interrupt again to stop at once."
        return Verdict("busy", "Stopping", sentence, share)
    if state.stage.name == "saving":
        return Verdict("busy", "Saving", "Writing the adapter…", share)
    parts = [where.capitalize()]
    if len(steps) > 1:
        # From the first update on, which leaves out the opening evaluation and the warm-up.
        elapsed = max(seconds - steps[0].seconds, 1e-9)
        parts.append(f"{(steps[-1].tokens - steps[0].tokens) / elapsed:,.0f} tokens/s")
        parts.append(f"about {duration(elapsed / (len(steps) - 1) * (total - done))} left")
    return Verdict("busy", "Training", " · ".join(parts), share)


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


def _next_steps(state: RunState, variable: str | None) -> list[tuple[str, str]]:
    if variable is None:
        is_4bit = state.facts.plan and state.facts.plan.quantization == "4bit"
        base = "the base model, loaded in NF4 as it was trained" if is_4bit else "the base model"
        return [("PeftModel.from_pretrained(base, ADAPTER)", f"puts it on {base}")]
    return [
        (f'{variable}.generate(["your prompt"])', "try it"),
        (f"{variable}.history", "every update's loss, as a DataFrame"),
        (f"model, tokenizer = {variable}.load()", "use it in your own code"),
    ]
