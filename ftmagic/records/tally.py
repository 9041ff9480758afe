"""A count of faults, with the first few by name."""

from ftmagic.records.base import Record

EXAMPLES_KEPT = 3


class Tally(Record):
    count: int = 0
    examples: list[str] = []

    def __bool__(self) -> bool:
        return self.count > 0


def tally(items: list[str]) -> Tally:
    return Tally(count=len(items), examples=items[:EXAMPLES_KEPT])
