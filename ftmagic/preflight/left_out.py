"""The finding for rows that have a harmful fault, and are left out unless it is ignored."""

from ftmagic.messages import counted
from ftmagic.records.checks import Draft, found
from ftmagic.records.data import HARMFUL_FAULTS, Data, Fault


def harmful_rows(data: Data, fault: Fault, which: str, fix: str, key: str | None = None) -> Draft:
    """`which` follows "3 rows". Where most rows go, the recipe is more likely wrong than they."""
    rows = data.having(fault)
    if fault not in data.left_out_for:
        message = f"The data has {counted(rows.count, 'row')} {which}."
        return found("warning", message, fix, evidence=rows, key=key)
    return found(
        "error" if rows.count > data.rows else "warning",
        f"Left out {counted(rows.count, 'row')} {which}.",
        f"{fix} To train on them as they are, add `ignore: [{HARMFUL_FAULTS[fault]}]`.",
        evidence=rows,
        key=key,
    )
