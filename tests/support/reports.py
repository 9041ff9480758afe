import re

from ftmagic.preflight.panel import preflight_of
from ftmagic.records.events import RunState
from tests.support.recorded import recipe


def finding(report, id):
    """The first finding with this id, errors and warnings before passes."""
    found = [each for each in report.findings if each.id == id]
    assert found, f"no finding {id} among {[each.id for each in report.findings]}"
    return min(found, key=lambda each: each.level == "ok")


def errors(report):
    return [each.id for each in report.findings if each.level == "error"]


def complaints(report):
    return [each.id for each in report.findings if each.level in ("error", "warning")]


def state_of(facts, asked=None, **fields):
    return RunState("router", "train", "llama-7b", preflight_of(asked or recipe(), facts), **fields)


def both_forms(bundle):
    """The text, and the HTML as a reader sees it with the stylesheet gone."""
    unstyled = re.sub(r"<style>.*?</style>|<[^>]+>", "", bundle["text/html"], flags=re.DOTALL)
    return [" ".join(form.lower().split()) for form in (bundle["text/plain"], unstyled)]
