"""What a threshold shows: its promise, the curve, and the labels that are seldom answered."""

from ftmagic.api.views.blocks import Plot, Rows, Table, Verdict
from ftmagic.api.views.chart import Curve, percent_chart
from ftmagic.api.views.rendering import View
from ftmagic.messages import counted
from ftmagic.records.scores import metric_name
from ftmagic.records.thresholds import Proof, percent

_FEWEST_ROWS, _SELDOM, _MOST_LISTED = 5, 0.7, 8


def threshold_view(proof: Proof, kind: str) -> View:
    rows = f"{counted(proof.rows, 'labelled row')}, which neither trained the model nor chose it"
    among = {
        "accuracy": counted(proof.counted, "answer"),
        "precision": f"{counted(proof.counted, 'answer')} of `{proof.positive}`",
        "recall": f"{counted(proof.counted, 'answered row')} of `{proof.positive}`",
    }
    seen = (
        f"{proof.right:,} of {among[proof.metric]} were right ({proof.right / proof.counted:.1%})"
    )
    facts = [("Proof", f"with 95% confidence, on {rows}. There, {seen}"), ("Rule", _rule(proof))]
    if proof.model_labelled:
        whose = f"{proof.model_labelled:,} of the labels are a teacher's"
        facts.append(("Agreement", f"{whose}, so its mistakes count as right"))
    return View(
        Verdict("ok", "Proven", proof.promise),
        Rows([*facts, *proof.remarks]),
        _plot(proof),
        _seldom_answered(proof, kind),
    )


def unproven_view(proof: Proof, sentence: str) -> View:
    return View(Verdict("warning", "Not proven", sentence), Rows(proof.remarks), _plot(proof))


def _rule(proof: Proof) -> str:
    gate = proof.gate
    reasons = [f"it is unlike the training rows, as {proof.unfamiliar:,} of these were"]
    if least := gate.least_confidence:
        unless = f" and its label is not `{gate.sure_label}`" if gate.sure_label else ""
        shown = f"{least:.1%}" if least < 0.999 else f"{100 * least:.6g}%"
        reasons.insert(0, f"its confidence is below {shown}{unless}")
    return f"a row is held back if {', or if '.join(reasons)}"


def _plot(proof: Proof) -> Plot | None:
    if len(proof.curve) < 2:
        return None
    name, target = metric_name(proof.metric, bool(proof.model_labelled)), 100 * proof.target
    line = [(100 * each.coverage, 100 * each.score) for each in proof.curve]
    chosen = [(100 * proof.coverage, 100 * proof.right / proof.counted)] if proof.counted else []
    curves = [
        Curve(f"{name} on the labelled rows", 0, line, dots=chosen),
        Curve(f"the promise of {percent(proof.target)}", 1, [(0, target), (100, target)]),
    ]
    return Plot(f"{name.capitalize()} against the share of rows answered", percent_chart(curves))


def _seldom_answered(proof: Proof, kind: str) -> Table | None:
    seldom = sorted(
        (answered / rows, part, rows)
        for part, (answered, rows) in proof.answered_by_part.items()
        if rows >= _FEWEST_ROWS and answered < _SELDOM * proof.coverage * rows
    )
    if not seldom:
        return None
    noun = {"label": "Label", "tags": "Tag"}.get(kind, "Filled field")
    rows = [(part, f"{count:,}", f"{share:.0%}") for share, part, count in seldom[:_MOST_LISTED]]
    more = f"And {len(seldom) - len(rows):,} more." if len(seldom) > len(rows) else ""
    return Table([noun, "Rows", "Answered"], rows, more, "Seldom answered")
