"""A plain TRL script that repeats a supervised run, and the files that it reads."""

import json
from dataclasses import replace
from enum import Enum
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from datasets import Dataset
from jinja2 import Environment, StrictUndefined

from ftmagic.data.chat import pin_date
from ftmagic.data.prepare import prepare
from ftmagic.data.snapshot import refuse_missing_rows
from ftmagic.data.tokenizer_changes import apply_changes
from ftmagic.export.format import Format, deliver, destination_of, staging_folder
from ftmagic.messages import FtmagicError
from ftmagic.models import hub, libraries
from ftmagic.models.adapters import lora_fields
from ftmagic.models.architecture import empty_architecture
from ftmagic.models.device import DTYPES
from ftmagic.models.hub import load_tokenizer, model_stop_ids
from ftmagic.models.loading import bitsandbytes_fields, stored_precision
from ftmagic.preflight.arguments import planned_fields
from ftmagic.preflight.planning.techniques import accumulation_effects
from ftmagic.recipe.derived import lora_of, method_of, model_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Data
from ftmagic.records.facts import Plan, Planned
from ftmagic.records.files import copy_once, write_once
from ftmagic.records.folder import RunFolder
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.watch import Watch

_LONGEST_LINE = 100


def write_inputs(history: Watch, recipe: Recipe, facts: Planned, to: Path) -> None:
    run, losses = history.folder, [each.loss for each in history.state.steps]
    model, data = facts.model, facts.data
    to.mkdir()
    stored = hub.fetch_description(
        model_of(recipe), model.commit, recipe.hub_endpoint, recipe.trust_remote_code
    )
    tokenizer = load_tokenizer(stored, model.vocabulary)
    apply_changes(tokenizer, model.tokenizer_changes)
    pin_date(tokenizer, run.manifest().created, recipe.template_options)
    rows = prepare(
        *(recipe, run, tokenizer),
        context=model.context,
        model_stop_ids=model_stop_ids(stored),
        path=to.with_name("rows.arrow"),
        progress=lambda done: None,
        split=history.split(),
    ).oversampled(history.task.label_weights, recipe.seed)
    counts = ("rows", "tokens", "trained_tokens")
    if any(getattr(rows.facts, name) != getattr(data, name) for name in counts):
        raise FtmagicError(
            f"The rows now give {rows.facts.tokens:,} tokens, and the run had {data.tokens:,}.",
            "Export with the tokenizer and the version of transformers that trained.",
        )
    tokenized = Dataset.from_file(str(rows.path))
    for name, chosen in (("train", rows.train), ("eval", rows.held_out)):
        if len(chosen):
            with (to / f"{name}.jsonl").open("w") as file:
                selected = tokenized.select(chosen, keep_in_memory=True)
                file.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in selected)
    tokenizer.save_pretrained(to / "tokenizer")
    (to / "losses.json").write_text(json.dumps(losses))
    if run.starting_adapter.exists():
        copy_once(run.starting_adapter, to / "start")


def script_text(run: RunFolder, recipe: Recipe, facts: Planned, inputs: str) -> str:
    """`inputs` is their folder, from the script's."""
    model, data, plan = facts.model, facts.data, facts.plan
    environment = Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined
    )
    environment.filters["python"] = _as_python
    template = environment.from_string((files(__package__) / "train.py.jinja").read_text())
    tokens, lora = model.tokenizer_changes.tokens, lora_of(recipe)
    token_ids, dtype = (
        [token.id for token in tokens],
        DTYPES[stored_precision(lora, plan.precision)],
    )
    base = hub.describe_again(
        model_of(recipe), model.commit, recipe.hub_endpoint, recipe.trust_remote_code
    )
    empty = empty_architecture(replace(base, layout=model.layout))
    quantizes = plan.quantization != "none" and not model.stored_as
    adapters = lora_fields(empty, lora, token_ids) if lora else {}
    adapters.pop("fan_in_fan_out", None)  # which PEFT sets by the layer that it finds
    started = facts.embeddings.started if facts.embeddings else []
    needed = [
        "transformers",
        "trl",
        "peft",
        *(["bitsandbytes"] if plan.quantization != "none" else []),
    ]
    return template.render(
        requirements=[f"{name}=={version(name)}" for name in needed],
        recipe=recipe,
        lora=adapters,
        plan=plan,
        commit=model.commit,
        files=inputs,
        fields=_fields(recipe, plan, data),
        stored=dtype,
        quantizes=bitsandbytes_fields(empty, plan.quantization, dtype) if quantizes else {},
        experts=list(empty.fused_experts) if packs_experts(recipe, facts) else [],
        groups_experts=libraries.chooses_experts_by_device(empty.model),
        model=model,
        token_ids=token_ids,
        starts={token.id: token.starts_from for token in tokens if token.id in started},
        continues=run.starting_adapter.exists(),
        has_held_out=bool(data.eval_rows),
    )


def packs_experts(recipe: Recipe, facts: Planned) -> bool:
    """Whether the script does. PEFT's adapters do not work on experts that bitsandbytes packs."""
    model, plan = facts.model, facts.plan
    lora = lora_of(recipe)
    is_nf4 = plan.quantization == "4bit" and model.stored_as != "mxfp4"
    return is_nf4 and model.quantizes_experts and not (lora and lora.experts)


def _fields(recipe: Recipe, plan: Plan, data: Data) -> dict[str, object]:
    # Stock TRL pads, and its micro-batches are all of one size.
    most = min(plan.micro_batch_tokens // min(data.longest, data.max_length), plan.micro_batch_rows)
    rows = max(n for n in range(1, max(most, 1) + 1) if plan.batch_size % n == 0)
    return libraries.with_warmup_as_read(planned_fields(recipe, plan, bool(data.eval_rows))) | {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "gradient_accumulation_steps": plan.batch_size // rows,
        libraries.checkpointing_field(): bool(plan.checkpointed),
        "use_cpu": plan.device == "cpu",
        "logging_steps": 1,
        "report_to": "none",
    }


def _as_python(value: object) -> str:
    if isinstance(value, list) and len(repr(value)) > _LONGEST_LINE:
        return "[\n" + "".join(f"            {each!r},\n" for each in value) + "        ]"
    return repr(value.value if isinstance(value, Enum) else value)


class Script(Format):
    reads_images, file_ending = False, ".py"

    def write(self) -> tuple[Path, tuple[str, ...]]:
        """Returns the script, and why its losses may stray from the run's."""
        run, state, overwrite = self.run, self.run.latest(), self.arguments.overwrite
        if not method_of(run.recipe).is_supervised:
            message = (
                f"A script repeats a supervised run, and this one is {run.recipe.method.upper()}."
            )
            raise FtmagicError(message, "Export the `adapter` or the `merged` model.")
        if not run.trained:
            message = (
                f"The run `{state.name}` has not begun to train, so its settings are not settled."
            )
            raise FtmagicError(message, "Its `report` says how far it has come.")
        recipe, facts = run.as_trained(recipe_on_its_base(run)), run.facts
        refuse_missing_rows(run.folder, facts.sources)
        inputs = place = destination_of(
            run, self.arguments.to, "script", self.file_ending, overwrite
        )
        if place.name:
            beside = place.folder / f"{place.path.stem}_files"
            inputs = destination_of(run, beside, "inputs", None, overwrite)
        script = place.path if place.name else place.folder / "train.py"
        text = script_text(run.folder, recipe, facts, inputs.path.name if place.name else "")
        with staging_folder() as staged:
            write_inputs(run, recipe, facts, staged)
            if place.name:
                deliver(staged, inputs, overwrite)
            write_once(staged / script.name, text.encode())
            deliver(staged, place, overwrite)
        return script, _differences(recipe, facts)


def _differences(recipe: Recipe, facts: Planned) -> tuple[str, ...]:
    plan, lora, model, reasons = facts.plan, lora_of(recipe), facts.model, []
    if plan.precision != "fp32":
        reasons.append(f"{plan.precision} rounds differently in other batches")
    is_packed = model.quantizes_experts and model.expert_parameters and plan.quantization == "4bit"
    if is_packed and lora and lora.experts:
        reasons.append("the experts stay unquantized, since PEFT adapts only those")
    return *reasons, *accumulation_effects(recipe, model)
