"""The preflight panel: what it says of the host, the data, the settings and the findings."""

from collections import defaultdict
from collections.abc import Iterator

from ftmagic.api.views.blocks import (
    Bar,
    Caption,
    Checks,
    Fold,
    Lengths,
    MemoryBar,
    Part,
    Previews,
    Rows,
    SettingRow,
    Settings,
    Small,
    Strip,
    Tone,
    Verdict,
    shares,
)
from ftmagic.api.views.ladder import left_out, planned_ladder
from ftmagic.api.views.rendering import View
from ftmagic.api.views.teaching import teaching_rows, tried_rows
from ftmagic.messages import (
    Finding,
    Level,
    code,
    counted,
    listing,
    magnitude,
    roughly,
    shortened,
    size,
)
from ftmagic.preflight.planning.cards import estimated_seconds
from ftmagic.preflight.planning.precision import best_precision
from ftmagic.records.data import Data, SourceSummary
from ftmagic.records.events import RunState, Setting, Stage, expected_seconds, passed
from ftmagic.records.facts import Facts
from ftmagic.records.host import Host, Runtime

_BEYOND_A_TRIAL = "batch_size max_length image_size learning_rate epochs answers keep".split()  # noqa: SIM905
_STAGE_WORDS = {
    "reading": "Reading the data",
    "teaching": "Asking the teacher",
    "starting": "Starting a fresh worker",
    "inspecting": "Reading the model's config",
    "tokenizing": "Tokenizing",
    "downloading": "Downloading the weights",
    "loading": "Loading the model",
    "trial": "Running the trial step",
    "embedding": "Embedding the rows, for the head's first fit",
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


def runtime_words(runtime: Runtime) -> str:
    if runtime.name == "local":
        return "local"
    mode = {True: "job", False: "interactive", None: None}[runtime.job]
    name = " ".join(filter(None, (runtime.name.capitalize(), runtime.version)))
    details = ", ".join(filter(None, (runtime.variant, mode)))
    return f"{name} ({details})" if details else name


def doctor_rows(facts: Facts) -> list[tuple[str, str]]:
    """What its findings do not already say."""
    rows = [row for row in host_rows(facts.host) if row[0] in ("Machine", "Hub", "Versions")]
    if device := facts.device:
        precision, reason = best_precision(device)
        free = f"{size(device.free_bytes)} of {size(device.total_bytes)} free"
        rows[1:1] = [("Device", f"{device.name}, {free}"), ("Precision", f"{precision}: {reason}")]
    return rows


def host_rows(host: Host) -> list[tuple[str, str]]:
    variables = [f"{name}={value}" for name, value in host.launcher_variables.items()]
    libraries = (f"{name} {version or 'missing'}" for name, version in host.versions.items())
    return [
        ("Runtime", runtime_words(host.runtime)),
        ("Evidence", "; ".join(host.runtime.evidence)),
        ("Machine", f"{host.system}, {counted(host.cores, 'core')}, {size(host.memory_bytes)}"),
        ("NVIDIA GPUs", listing(host.gpus) or "none listed by `nvidia-smi`"),
        ("Launcher", f"{code(variables)}: hidden from runs" if variables else "no variables set"),
        ("Autologging", "on: kept away from runs" if host.autologging else "off"),
        ("Hub", host.hub_endpoint or "huggingface.co"),
        ("Versions", f"Python {host.python}, {', '.join(libraries)}"),
    ]


def data_rows(facts: Facts) -> Iterator[tuple[str, Part | list[Part]]]:
    notes, data = [describe_source(source) for source in facts.sources], facts.data
    if data is None:
        if facts.sources:
            rows = sum(source.rows for source in facts.sources)
            yield "Data", [f"{counted(rows, 'row')} read", *map(Small, notes)]
        return
    counts = [f"{counted(data.rows, 'pair' if data.kind == 'pairs' else 'row')} to train on"]
    counts += [f"{data.rows_dropped:,} left out"] if data.rows_dropped else []
    counts += [f"{data.eval_rows:,} to evaluate on" if data.eval_rows else "no evaluation set"]
    if chosen := len(data.validation_numbers):
        use = "also fit the head" if data.fits_validation else "are for validation"
        tests = f"{data.test_rows:,} are the test rows that give the score"
        notes.append(f"Of the evaluation rows, {chosen:,} {use}, and {tests}.")
    share = f" ({data.trained_tokens / data.tokens:.0%})" if data.tokens else ""
    learnt = f"{data.trained_tokens:,} of {counted(data.tokens, 'token')} carry loss{share}."
    if data.kind == "prompts":
        learnt = "They are prompts: what carries loss is what the model samples after them."
    learnt = data.reading if data.for_a_classifier else learnt
    headline = f"{', '.join(counts)} ({data.eval_reason}). {learnt}".rstrip()
    if data.rows_split:
        notes.append(
            f"{counted(data.rows_split, 'row')} became {data.split_into:,} sequences, each counted "
            "as a row to train on. A long document is split, and an answer stands alone where the "
            "template would rewrite it once another turn follows."
        )
    if data.examined:
        notes.append(f"Tokens, lengths and faults are those of {counted(data.examined, 'row')}.")
    if data.system and data.conversations:
        notes.append(f"`{shortened(data.system)}` is also the system prompt for predictions.")
    if data.tools:
        notes.append(f"Predictions are offered the rows' {counted(len(data.tools), 'tool')}.")
    if options := data.template.options:
        pairs = code(f"{name}: {value}" for name, value in options.items())
        notes.append(f"The template gets {pairs}, in training and in `generate`.")
    yield "Data", [headline, *map(Small, notes)]
    if facts.answers and facts.answers.fields:
        by_kind = defaultdict[str, list[str]](list)
        for name, words in facts.answers.fields.items():
            by_kind[words].append(name)
        yield (
            "Fields",
            [f"{words.capitalize()}: {code(it, most=20)}" for words, it in by_kind.items()],
        )
    if images := data.images:
        fewest, most = images.fewest_tokens, images.most_tokens
        each = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
        caption = f"{counted(images.count, 'image')} of {each} tokens each, which carry no loss. "
        caption += "The model gets them like this."
        yield "Images", [caption, images]
    if data.previews:
        yield "Rows", Previews(data.previews)


def describe_source(source: SourceSummary) -> str:
    held_out = "evaluation " if source.held_out else ""
    parts = [f"{counted(source.rows, held_out + 'row')}, as {source.shape}"]
    parts += [f"{role} from `{name}`" for role, name in source.columns.items() if role != name]
    if source.sampled_from:
        parts.append(f"sampled from {source.sampled_from:,}")
    if source.weight:
        parts.append(f"weight {source.weight:g}, so an epoch takes each row that often")
    if source.unused_columns:
        parts.append(f"not used: {code(source.unused_columns, most=8)}")
    if source.encodings:
        parts.append(f"read as {listing(source.encodings)} (set `encoding` if that is wrong)")
    if source.skipped:
        parts.append(f"skipped {listing(counted(n, kind) for kind, n in source.skipped.items())}")
    part = f" ({source.part})" if source.part else ""
    return f"`{source.name}`{part}: {'; '.join(parts)}."


def lengths_of(data: Data | None) -> Lengths | None:
    if not (data and (histogram := data.histogram)):
        return None
    bars = []
    for index, share in enumerate(shares(histogram.counts)):
        low = histogram.first + index * histogram.width
        high = min(low + histogram.width - 1, data.longest)
        span = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        label = f"{counted(histogram.counts[index], 'row')} of {span} tokens"
        bars.append(Bar(share, label, marked=high > data.max_length))
    cut_before = next((index for index, bar in enumerate(bars) if bar.marked), None)
    is_cut = cut_before is not None or data.having("cut")
    cut = f"cut at {data.max_length:,}" if is_cut else "none is cut"
    caption = f"{histogram.first:,} to {data.longest:,} tokens a row, median {data.median:,}; {cut}"
    return Lengths(bars, cut_before, caption)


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
        Rows([*data_rows(facts), *teaching_rows(facts)]),
        tried_rows(facts),
        planned_ladder(state),
        Rows([] if state.goal == "train" else left_out(state)),
        _settings(state, is_busy),
        Checks("ok", at("ok")),
        Checks("not_checked", [] if is_busy or state.is_choosing else at("not_checked")),
    )


def _awaits_the_teacher(facts: Facts) -> bool:
    return bool(facts.teaching and facts.teaching.to_ask)


def _settings(state: RunState, is_busy: bool) -> Fold | None:
    """Folded away where they are what a run asked for, behind a digest of what was observed."""
    facts = state.facts
    rows = [_row(*each, is_busy) for each in state.preflight.settings.items()]
    if not rows or _awaits_the_teacher(facts):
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
    word = "Labelling" if stage.name == "teaching" else "Checking"
    return Verdict("busy", word, _joined(stage_words(stage), extent, by=": ") + "…", share)


def _verdict(state: RunState) -> Verdict:
    if state.is_choosing and state.training_began and not state.ended:
        return Verdict("ok", "Ready", "The rows are checked. Below is the candidate in training.")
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
        sentence = f"Two trial steps ran, and the {learners} {'do not ' if is_still else ''}learn."
        if (seconds := expected_seconds(facts)) and not (state.chosen and facts.is_classifier):
            sentence += f" Training should take {roughly(seconds)}."
    elif facts.plan and facts.plan.setbacks:
        word, sentence = "Replanned", "The trial step passed on an earlier plan than this one."
    elif facts.is_classifier and state.training_began:
        word, sentence = "Ready", "The rows are checked."
        sentence += (
            "" if state.is_choosing else " Only a head is fitted, so there is no trial step."
        )
    elif facts.teaching and _awaits_the_teacher(facts):
        sent = counted(len(facts.teaching.tried), "row")
        word = "Partly checked" if facts.teaching.tried else "Planned"
        sentence = (
            f"The teacher was tried on {sent}." if facts.teaching.tried else "Nothing was sent."
        )
        sentence += " The training is planned once the rows have their answers."
    elif facts.installation:
        word, sentence = "Ready", "The libraries import, and a 4-bit product runs."
    elif facts.no_trial:
        word, sentence = "Partly checked", facts.no_trial.reason
    else:
        word, sentence = "Planned", "No weights were loaded, so nothing is observed yet."
        if (span := estimated_seconds(facts)) and facts.device:
            times = listing(dict.fromkeys(map(roughly, span)), "to").replace("to about", "to")
            sentence += f" As a rough estimate, the steps take {times} on the {facts.device.name}."
    if (resume := facts.resume) and resume.step:
        plan = f"a new plan: {why}" if (why := resume.replanned_because) else "the stored plan"
        sentence += f" Resuming after step {resume.step:,}, with {plan}."
    tone: Tone = "warning" if warnings else "ok" if word == "Ready" else "quiet"
    return Verdict(tone, word, f"{sentence} {counts}." if counts else sentence)


def _subject(state: RunState) -> str:
    model, device = state.facts.model, state.facts.device
    return _joined(
        state.facts.trainer.name if state.facts.trainer else None,
        state.chosen.model
        if state.chosen
        else model.name
        if model and state.rungs
        else state.model,
        f"{magnitude(model.parameters)} parameters" if model and model.parameters else None,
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
    elif facts.plan and facts.plan.updates and facts.model:
        chosen, layers, kind = facts.plan.checkpointed, facts.model.layers, "planned"
    else:
        return None
    caption = f"{len(chosen)} of {layers} use gradient checkpointing ({kind})"
    return Strip([index in chosen for index in range(layers)], caption) if layers else None


def _memory(facts: Facts) -> MemoryBar | None:
    if not facts.plan or (facts.is_classifier and not facts.plan.updates):
        return None
    memory, seen = facts.plan.memory, facts.observed
    predicted, limit = memory.predicted_bytes, memory.limit_bytes
    headline = (
        f"{'roughly ' if memory.is_rough else ''}{size(predicted)} predicted, of {size(limit)}"
    )
    if seen:
        headline += f"; the trial took {size(seen.peak_bytes)} ({seen.peak_method})"
    scale = max(predicted, limit, seen.peak_bytes if seen else 0, 1)
    parts = [(f"{name} {size(n)}", n / scale) for name, n in memory.by_component.items() if n]
    return MemoryBar(headline, parts, limit / scale, seen.peak_bytes / scale if seen else None)
