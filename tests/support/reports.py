def finding(report, id):
    """The first finding with this id, errors and warnings before passes."""
    found = [each for each in report.findings if each.id == id]
    assert found, f"no finding {id} among {[each.id for each in report.findings]}"
    return min(found, key=lambda each: each.level == "ok")


def errors(report):
    return [each.id for each in report.findings if each.level == "error"]


def complaints(report):
    return [each.id for each in report.findings if each.level in ("error", "warning")]
