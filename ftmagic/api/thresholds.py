"""`run.threshold()`: proving one, storing it with the run, and finding it again."""

import random
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import cast

from ftmagic.api.asking import rows_for
from ftmagic.api.evaluating import examples_to_score, spent_rows
from ftmagic.api.reports import Threshold
from ftmagic.api.views.front_end import announce, has_front_end, working
from ftmagic.api.views.thresholds import unproven_view
from ftmagic.data.examples import examples_in, training_sample
from ftmagic.inference.bounds import fewest_rows
from ftmagic.inference.evaluator import Remarks, answers_of, as_scored
from ftmagic.inference.proving import Evidence
from ftmagic.messages import FtmagicError, code, counted
from ftmagic.recipe.derived import method_of, split_columns
from ftmagic.records.scores import metric_name
from ftmagic.records.thresholds import Promised, Proof, percent
from ftmagic.runs.calibration import calibration_of
from ftmagic.runs.held_model import held_model
from ftmagic.runs.watch import Watch
from ftmagic.serving.familiarity import Familiarity
from ftmagic.serving.gate import Gate
from ftmagic.serving.outputs import output_of
from ftmagic.serving.predictor import Example
from ftmagic.tasks.kinds import KINDS


def prove(
    run: Watch,
    targets: Mapping[str, object],
    data: object,
    columns: Mapping[str, object] | None,
) -> Threshold:
    run.adapter()  # which says why, if nothing was trained
    task, (metric, target) = run.task, _promise(run, targets)
    examples, remarks = _independent_rows(run, data, columns)
    training = training_sample(run.folder, run.facts, method_of(run.recipe).rows)
    gate = Gate(calibration=calibration_of(run, working), familiarity=Familiarity.of(training))
    with (
        working("Proving", f"Asking the model {counted(len(examples), 'question')}…"),
        held_model(run).predictor(task) as predictor,
    ):
        evidence = Evidence(task, metric, examples, answers_of(predictor, examples), gate)
    proof = evidence.proof(target, run=run.manifest.uid, weights=run.weights_name, remarks=remarks)
    if not proof.counted:
        message = f"{_promised(proof)} cannot be proven on {counted(proof.rows, 'row')}."
        if has_front_end():
            announce(unproven_view(proof, message))
        raise FtmagicError(message, _advice(evidence, proof), id="threshold-unproven")
    if proof != _stored(run).get(proof.name):
        with suppress(OSError):  # its folder may be read-only, and the object serves all the same
            run.folder.write_threshold(proof)
    return Threshold(proof, task.kind)


def proof_for(run: Watch, given: object) -> Proof:
    """`given` is a `Threshold`, or the name of one that the run has stored."""
    if isinstance(given, Threshold):
        proof = given._proof  # noqa: SLF001
        if (proof.run, proof.weights) == (run.manifest.uid, run.weights_name):
            return proof
        message = "This threshold was proven for another model, and promises nothing for this one."
    elif isinstance(given, str):
        metric, _, target = given.partition("=")
        with suppress(KeyError, ValueError):
            return _stored(run)[f"{metric.strip()}={float(target):g}"]
        message = f"This run has no threshold `{given}`."
    else:
        message = f"`threshold` is {given!r:.40}, and only one that was proven promises anything."
    prove_one = "what `run.threshold(accuracy=0.98)` returns, or `ftmagic threshold` names"
    known = f" This run has {code(stored)}." if (stored := _stored(run)) else ""
    raise FtmagicError(message, f"Give {prove_one}.{known}")


def _stored(run: Watch) -> dict[str, Proof]:
    """The latest of each name."""
    own = run.manifest.uid, run.weights_name
    return {each.name: each for each in run.folder.thresholds() if (each.run, each.weights) == own}


def _promise(run: Watch, targets: Mapping[str, object]) -> tuple[Promised, float]:
    task = run.task
    if task.kind not in ("label", "tags", "json") or not output_of(task).is_constrained:
        raise FtmagicError(
            "A threshold is for labels, tags and JSON, and this run's answers are "
            f"{KINDS[task.kind].description(task) if task.is_constrained else 'free text'}.",
            "If they are labels, train with `answers: label`.",
        )
    if len(given := [name for name in targets if targets[name] is not None]) != 1:
        raise FtmagicError(
            f"A threshold proves one of {code(targets, 'or')}.",
            "Give exactly one, as in `threshold(accuracy=0.98)`.",
        )
    target = targets[metric := given[0]]
    if not isinstance(target, Real) or not 0 < float(target) < 1:
        fix = "Give a share between 0 and 1, such as 0.98. No number of rows proves 1."
        raise FtmagicError(f"`{metric}` is {target!r:.40}.", fix)
    if metric != "accuracy" and task.positive is None:
        message = f"`{metric}` is that of the positive one of two labels, and this run has none."
        raise FtmagicError(message, "Give `accuracy`.")
    return cast(Promised, metric), float(target)


def _independent_rows(
    run: Watch, data: object, columns: Mapping[str, object] | None
) -> tuple[list[Example], Remarks]:
    """The bound counts each row as a new draw, which a repeat or a group's second row is not."""
    given = [as_scored(run.task, each) for each in _examples(run, data, columns)]
    labelled = [each for each in given if each.reference is not None and not each.problem]
    is_spent, remarks = spent_rows(run, labelled)
    unseen = [each for each, spent in zip(labelled, is_spent, strict=True) if not spent]
    shuffled = random.Random(0).sample(unseen, len(unseen))
    different = {each.key: each for each in shuffled}.values()
    independent = list({each.group or each.key: each for each in different}.values())
    left_out = {
        "without a prompt or an answer": len(given) - len(labelled),
        "with a prompt that trained the model or chose it": len(labelled) - len(unseen),
        "with another row's prompt": len(unseen) - len(different),
        "since a group counts once": len(different) - len(independent),
    }
    remarks += [("Left out", f"{counted(n, 'row')} {why}") for why, n in left_out.items() if n]
    if not independent:
        raise FtmagicError(
            f"No row can prove a threshold: {'; '.join(why for _, why in remarks)}.",
            "Give `data` labelled rows that the run has not seen.",
        )
    return independent, remarks


def _examples(run: Watch, data: object, columns: Mapping[str, object] | None) -> list[Example]:
    """The rows to prove on. If the run was split by a group column, `data` must have it too."""
    if data is None or not (group := split_columns(run.recipe).get("group")):
        return examples_to_score(run, data, columns)
    return examples_in(rows_for(run, data, columns, {"group": group}))


def _promised(proof: Proof) -> str:
    name = metric_name(proof.metric, bool(proof.model_labelled))
    return f"{'An' if name[0] == 'a' else 'A'} {name} of {percent(proof.target)}"


def _advice(evidence: Evidence, proof: Proof) -> str:
    trials, target = evidence.trials, proof.target
    if needed := trials.rows_needed(target):
        rows = float(f"{needed * proof.rows / len(trials.sureness):.2g}")
        advice = f"If other rows are like these, about {rows:,.0f} would prove it, given as `data`."
    else:
        advice = (
            f"It takes at least {fewest_rows(target):,} answers without a mistake, and more rows "
            "like these are unlikely to prove it. A better model may."
        )
    if lower := trials.highest_target(target):
        gate = evidence.gate_at(trials.threshold_for(trials.most_proven(lower)))
        answers = gate.applied(evidence.examples, evidence.predictions)
        share = sum(each.text is not None for each in answers) / proof.rows
        advice += (
            f" These rows prove `{proof.metric}={lower:g}`, with {share:.0%} of them answered."
        )
    return advice
