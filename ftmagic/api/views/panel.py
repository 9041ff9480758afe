"""What the preflight panel says."""

from ftmagic.api.views.blocks import (
    Caption,
    Checks,
    Fold,
    MemoryBar,
    Rows,
    SettingRow,
    Settings,
    Strip,
    Tone,
    Verdict,
)
from ftmagic.api.views.data import data_rows, lengths_of
from ftmagic.api.views.host import doctor_rows, runtime_words
from ftmagic.api.views.rendering import View
from ftmagic.messages import Finding, Level, counted, listing, magnitude, roughly, size
from ftmagic.records.events import RunState, Setting, Stage
from ftmagic.records.facts import Facts
from ftmagic.records.report import expected_seconds, passed

_BEYOND_A_TRIAL = "batch_size max_length image_size learning_rate epochs answers keep".split()  # noqa: SIM905
_STAGE_WORDS = {
    "reading": "Reading the data",
    "starting": "Starting a fresh worker",
    "inspecting": "Reading the model's config",
    "tokenizing": "Tokenizing",
    "downloading": "Downloading the weights",
    "loading": "Loading the model",
    "trial": "Running the trial step",
    "timing": "Timing the fast path against stock TRL",
    "sampling": "Sampling groups, and calling the rewards",
    "scoring": "Computing the reference's log-probabilities",
    "examining": "Reading the trainer",
    "collating": "Collating its rows",
    "trying": "Trying the libraries, the device and the Hub in a fresh process",
}
_IN_THE_DIGEST = ("Precision", "Gradient checkpointing", "Quantization", "Fast path", "Device")
_SETTING_WORDS = {
    "checkpointing": "Gradient checkpointing",
    "lora": "Adapters",
    "device_map": "Device",
}


def panel_view(state: RunState) -> View:
    facts, is_busy = state.facts, not state.ended and not state.training_began

    def at(*levels: Level) -> list[Finding]:
        return [each for level in levels for each in state.findings if each.level == level]

    return View(
        _busy(state.stage) if is_busy else _verdict(state),
        Caption(_subject(state), listing(facts.host.runtime.evidence)),
        *at("error"),
        Rows(doctor_rows(facts) if facts.route == "host" else []),
        *at("warning", "fixed"),
        Rows(list(data_rows(facts))),
        _settings(state, is_busy),
        Checks("ok", at("ok")),
        Checks("not_checked", [] if is_busy else at("not_checked")),
    )


def _settings(state: RunState, is_busy: bool) -> Fold | None:
    """Folded away where they are what a run asked for, behind a digest of what was observed."""
    facts = state.facts
    if not (rows := [_row(*each, is_busy) for each in state.preflight.settings.items()]):
        return None
    same = (row for row in rows if row.label in _IN_THE_DIGEST and row.match == "same")
    seen = " · ".join(f"{row.label.lower()} {row.observed}" for row in same)
    digest = _joined("Settings and memory", seen and f"Observed: {seen}", by=". ")
    drawn = {"Layers": _strip(facts), "Memory": _memory(facts), "Lengths": lengths_of(facts.data)}
    drawings = Rows([(label, part) for label, part in drawn.items() if part])
    is_a_run = facts.route == "recipe" and state.goal == "train" and not state.errors
    is_open = not is_a_run or any(row.match == "differs" for row in rows)
    return Fold(digest, [Settings(rows, "…" if is_busy else "–"), drawings], is_open)


def stage_words(stage: Stage) -> str:
    return _STAGE_WORDS.get(stage.name, "")


def _joined(*parts: str | None, by: str = " · ") -> str:
    return by.join(filter(None, parts))


def _busy(stage: Stage) -> Verdict:
    extent = ""
    if stage.name == "downloading":
        extent = _joined(size(stage.done), size(stage.total) if stage.total else None, by=" of ")
    elif stage.total:
        unit = {"loading": "tensors", "trial": "steps", "sampling": "groups"}.get(
            stage.name, "rows"
        )
        extent = f"{stage.done:,} of {stage.total:,} {unit}"
    elif stage.done:
        extent = counted(stage.done, "row")
    share = min(stage.done / stage.total, 1) if stage.total else None
    return Verdict("busy", "Checking", _joined(stage_words(stage), extent, by=": ") + "…", share)


def _verdict(state: RunState) -> Verdict:
    if errors := state.errors:
        if state.training_began:
            return Verdict("error", "Failed", "The checks passed, but training then failed.")
        verb = "stands" if len(errors) == 1 else "stand"
        sentence = f"{counted(len(errors), 'error')} {verb} in the way."
        is_untrained = state.facts.route == "recipe" and not state.trained
        sentence += " Nothing was trained." if is_untrained else ""
        return Verdict("error", "Will not work", sentence)
    if not passed(state):
        return Verdict("quiet", "Stopped", "The checks were interrupted.")
    if state.status == "stopped":
        return Verdict("quiet", "Stopped", "The checks passed, and training was then stopped.")
    warnings = sum(f.level == "warning" and not f.ignored for f in state.findings)
    ignored = sum(f.ignored for f in state.findings)
    fixed = sum(f.level == "fixed" for f in state.findings)
    counts = _joined(
        counted(warnings, "warning") if warnings else None,
        f"{counted(fixed, 'problem')} fixed" if fixed else None,
        f"{counted(ignored, 'finding')} ignored" if ignored else None,
        by=", ",
    )
    facts = state.facts
    if facts.observed:
        learners = "adapters" if facts.model and facts.model.adapter_parameters else "weights"
        is_still = facts.observed.unmoved.count == facts.observed.trainable_tensors
        word = "Ready"
        sentence = f"Two trial steps ran, and the {learners} {'do not ' * is_still}learn."
        if seconds := expected_seconds(facts):
            sentence += f" Training should take {roughly(seconds)}."
    elif facts.plan and facts.plan.setbacks:
        word, sentence = "Replanned", "The trial step passed on an earlier plan than this one."
    elif facts.installation:
        word, sentence = "Ready", "The libraries import, and a 4-bit product runs."
    elif facts.no_trial:
        word, sentence = "Partly checked", facts.no_trial.reason
    else:
        word, sentence = "Planned", "No weights were loaded, so nothing is observed yet."
    if (resume := facts.resume) and resume.step:
        plan = f"a new plan: {why}" if (why := resume.replanned_because) else "the stored plan"
        sentence += f" Resuming after step {resume.step:,}, with {plan}."
    tone: Tone = "warning" if warnings else "ok" if word == "Ready" else "quiet"
    return Verdict(tone, word, f"{sentence} {counts}." if counts else sentence)


def _subject(state: RunState) -> str:
    model, device = state.facts.model, state.facts.device
    return _joined(
        state.facts.trainer.name if state.facts.trainer else None,
        state.model,
        f"{magnitude(model.parameters)} parameters" if model else None,
        device.name.removeprefix("the ") if device else None,
        runtime_words(state.facts.host.runtime),
    )


def _row(name: str, setting: Setting, is_busy: bool) -> SettingRow:
    label = _SETTING_WORDS.get(name) or name.replace("_", " ").capitalize()
    if setting.observed is not None:
        is_same = setting.observed == setting.planned
        return SettingRow(label, setting, setting.observed, "same" if is_same else "differs")
    if name in _BEYOND_A_TRIAL:
        return SettingRow(label, setting, "", "unknown")
    return SettingRow(label, setting, "…" if is_busy else "not checked", "unknown")


def _strip(facts: Facts) -> Strip | None:
    if facts.observed:
        chosen, layers, kind = facts.observed.recomputed, facts.observed.layers, "observed"
    elif facts.plan and facts.model:
        chosen, layers, kind = facts.plan.checkpointed, facts.model.layers, "planned"
    else:
        return None
    caption = f"{len(chosen)} of {layers} use gradient checkpointing ({kind})"
    return Strip([index in chosen for index in range(layers)], caption) if layers else None


def _memory(facts: Facts) -> MemoryBar | None:
    if not facts.plan:
        return None
    memory, seen = facts.plan.memory, facts.observed
    predicted, limit = memory.predicted_bytes, memory.limit_bytes
    headline = f"{'roughly ' * memory.is_rough}{size(predicted)} predicted, of {size(limit)}"
    if seen:
        headline += f"; the trial took {size(seen.peak_bytes)} ({seen.peak_method})"
    scale = max(predicted, limit, seen.peak_bytes if seen else 0, 1)
    parts = [(f"{name} {size(n)}", n / scale) for name, n in memory.by_component.items() if n]
    return MemoryBar(headline, parts, limit / scale, seen.peak_bytes / scale if seen else None)
