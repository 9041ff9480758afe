"""Checks, in which recorded facts go in and findings come out. Each file has one subject."""

from collections.abc import Collection, Iterable
from importlib import import_module
from pkgutil import iter_modules

from ftmagic.messages import Finding, did_you_mean
from ftmagic.methods import METHODS
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import CHECKS, Check, Draft, Findings, check, found
from ftmagic.records.facts import Facts, Route

# Importing a subject registers its checks. The methods have registered theirs.
for _subject in iter_modules(__path__):
    import_module(f"{__name__}.{_subject.name}")

# The others are about templates, adapters, quantization and what else only a decoder has.
_FOR_CLASSIFIERS = frozenset((
    "adapter-frozen", "answers-conflict", "assistant-mask-empty", "bf16-on-old-gpu",
    "checkpoint-incomplete", "checkpointing-impossible", "columns-swapped", "device-map-conflict",
    "duplicate-rows", "empty-answers", "empty-prompts", "ephemeral-output", "eval-groups-split",
    "eval-rows-in-training", "evaluation-set-needed", "files-not-read", "folklore-variables",
    "fp16-needs-cuda", "fp16-overflow-nan", "gc-no-grads", "gc-silently-off",
    "gpu-arch-unsupported", "gpu-unused", "ignore-unknown", "images-unused", "labels-imbalanced",
    "labels-near-duplicate", "labels-rare", "max-length-beyond-model", "metric-unfit",
    "mlflow-autologging", "no-rows-left", "oom-stale-notebook", "output-unwritable",
    "pickle-weights", "plan-does-not-fit", "precision-differs", "stray-distributed-env",
    "stray-quotes", "trainer-field", "truncation-removes-answer", "turn-keys-not-read",
    "version-mismatch", "teacher-unanswered", "corrections-unmatched",
))  # fmt: skip


def run_checks(
    facts: Facts, recipe: Recipe | None = None, ignore: Collection[str] = ()
) -> list[Finding]:
    ignore = recipe.ignore if recipe else ignore
    method = method_of(recipe) if recipe else facts.trainer and METHODS[facts.trainer.method]()
    known = {"recipe": recipe, "method": method, "ignore": ignore, **dict(facts)}
    findings = []
    for each in (it for it in CHECKS if isinstance(method, it.of) and _applies(it, facts)):
        if any(known[name] is None for name in each.requires):
            findings.append(Finding(id=each.id, level="not_checked", message=each.question))
        else:
            drafts: Iterable[Draft] = each.function(*(known[name] for name in each.needs))
            findings += [_finished(draft, each, facts, ignore) for draft in drafts]
    return findings


def _applies(each: Check, facts: Facts) -> bool:
    if facts.route not in each.routes or not facts.is_classifier:
        return facts.route in each.routes
    kind = facts.model.kind if facts.model else None
    # Only a tuned encoder takes steps, and TF-IDF has no tokens and no weights to load.
    absent = {"frozen": {"observed"}, "linear": {"observed", "model", "plan"}}.get(kind or "", ())
    is_of_the_output = each.id == "output-unwritable"
    return each.id in _FOR_CLASSIFIERS and (is_of_the_output or each.requires.isdisjoint(absent))


def _finished(draft: Draft, source: Check, facts: Facts, ignore: Collection[str]) -> Finding:
    fields = draft.model_dump() | {"id": source.id}
    if facts.route != "recipe":
        fields |= {"fix": draft.in_code or draft.fix, "key": None}
    if "data" in source.needs and facts.data and facts.data.examined:
        fields["message"] += f" ({facts.data.examined:,} rows were examined.)"
    if source.can_be_ignored and source.id in ignore and draft.level in ("error", "warning"):
        fields |= {"level": "warning", "ignored": True}
    return Finding.model_validate(fields)


@check("ignore-unknown")
def ignored_ids_exist(ignore: Collection[str], route: Route) -> Findings:
    """Whether each id under `ignore` is that of a check which can be let pass."""
    ids = {each.id for each in CHECKS}
    for id in ignore:
        named = [each for each in CHECKS if each.id == id and route in each.routes]
        if id not in ids:
            fix = did_you_mean(id, ids) or "Copy the id that stands beside the finding."
            yield found("warning", f"`ignore` lists `{id}`, which is no check.", fix, key="ignore")
        elif named and not any(each.can_be_ignored for each in named):
            message = f"`ignore` lists `{id}`, but no run can start while that fails."
            yield found("warning", message, "Remove it from the list.", key="ignore")
