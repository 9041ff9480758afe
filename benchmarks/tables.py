"""Results as Markdown, for `docs/performance.md`."""

import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import TypeVar

T = TypeVar("T")

FAILED = "**failed**"


def print_table(head: list[str], rows: list[list[str]]) -> None:
    start_table(head)
    for cells in rows:
        print_row(cells)
    print(flush=True)


def start_table(head: list[str]) -> None:
    print_row(head)
    print_row(["---"] * len(head))


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(' '.join(each.split()) for each in cells)} |", flush=True)


def attempted(name: str, measure: Callable[[], T]) -> T | None:
    """What fails gets a row that says so. All else that it prints goes to stderr."""
    try:
        with redirect_stdout(sys.stderr):
            return measure()
    except Exception as error:
        traceback.print_exc()
        print_row([name, FAILED, f"{type(error).__name__}: {error}"[:300]])
        return None
