"""Columns beside a row's shape: its group, its date, another's answer, or what a teacher fills."""

import difflib
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from ftmagic.data.shapes import CONVERSATIONS, PAIR
from ftmagic.data.table import Table
from ftmagic.messages import DataError, code, did_you_mean, shortened
from ftmagic.serving.cells import BadRow, Shown, column_named, folded, is_blank
from ftmagic.serving.prompts import Cells, column_names
from ftmagic.serving.task import number_in
from ftmagic.serving.turns import Row

_GROUP_NAME = re.compile(
    r"(.*_)(id|key|name)|(customer|user|author|account|patient|session|thread|group|product)(id)?"
)
_MOST_ROWS, _MOST_COLUMNS, _LONGEST_VALUE = 20_000, 30, 200
# A column with fewer values, or one that has much of the table, is a category.
_FEWEST_GROUPS, _LARGEST_SHARE = 15, 0.25
_A_TYPO = 0.85


class SideColumns:
    def __init__(self, asked: Mapping[str, str]) -> None:
        """`asked` has a column's name under `group`, `latest` or `against`."""
        self._asked = asked

    def among(self, names: Sequence[str]) -> list[str]:
        return list(filter(None, (column_named(names, name) for name in self._asked.values())))

    def add_to(self, row: Row, record: Mapping[str, object], table: Table, is_first: bool) -> None:
        """A key that a later JSON row leaves out is an empty cell."""
        for key, wanted in self._asked.items():
            if not (name := column_named(list(record), wanted)) and is_first:
                names = [*record, *table.unread_columns]
                raise DataError(
                    f"{table.name} has no column `{wanted}`, which `{key}` names.",
                    did_you_mean(wanted, names) or f"It has {code(names, most=30)}.",
                    id="columns",
                )
            cells = Cells(record, {key: name} if name else {})
            if key == "latest":
                row["latest"] = _moment(cells, wanted)
            elif key == "against":
                row["against"] = cells.turns(key, "assistant")[-1]["content"].strip()
            elif group := cells.text(key).strip():
                row["group"] = group.removesuffix(".0")  # as pandas holds ids beside a gap


class TaughtColumns:
    """The answer's columns, which a table may lack where a teacher fills them."""

    def __init__(self, asked: Mapping[str, str | Sequence[str]]) -> None:
        self._named = column_names([asked["completion"]]) if "completion" in asked else []
        self._is_record = not isinstance(asked.get("completion", ""), str)
        self._is_needed = not asked.keys() & {"messages", "text"}
        self._others = column_names(asked[role] for role in asked if role != "completion")

    def absent(self, names: Sequence[str]) -> list[str]:
        if self._named:
            return [name for name in self._named if not column_named(names, name)]
        spellings = (*PAIR.required["completion"], *CONVERSATIONS)
        has_one = any(column_named(names, name) for name in spellings)
        return ["completion"] if self._is_needed and not has_one else []

    def completed(
        self, record: Mapping[str, object], table: Table, *, is_first: bool
    ) -> Mapping[str, object]:
        absent = self.absent(list(record))
        others = [it for it in (*record, *table.unread_columns) if it not in self._others]
        for name in absent if is_first else ():
            if near := difflib.get_close_matches(name, others, n=1, cutoff=_A_TYPO):
                raise DataError(
                    f"{table.name} has no column `{name}`, so the teacher would answer every row.",
                    f"Did you mean `{near[0]}`? If not, give the new column another name.",
                    id="columns",
                )
        return {**record, **dict.fromkeys(absent)}

    def are_blank(self, record: Mapping[str, object]) -> bool:
        """Whether every field of a record is empty, which would otherwise read as an answer."""
        cells = (record.get(column_named(list(record), name) or name) for name in self._named)
        return self._is_record and all(map(is_blank, cells))


def _moment(cells: Cells, name: str) -> float:
    value = cells.get("latest")
    text = Cells({name: value.value if isinstance(value, Shown) else value}, {"": name}).text("")
    if (number := number_in(text)) is not None:
        return number
    if not text.strip():
        raise BadRow(f"`{name}` is empty.", "Give the row its date, or remove it.")
    if len(readings := _readings(text.strip())) != 1:
        why = "whose day and month could be either way round" if readings else "which is no date"
        raise BadRow(
            f"`{name}` holds `{shortened(text)}`, {why}.",
            "Write dates like 2024-03-31, or convert them with `pandas.to_datetime`.",
        )
    return readings.pop()


def _readings(text: str) -> set[float]:
    """The moments that the text may stand for, in seconds."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return {moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()}
    import pandas as pd

    orders = (False,) if re.match(r"\d{4}", text) else (False, True)
    with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
        if re.search(r"\d{4}", text):
            return {pd.to_datetime(text, dayfirst=each, utc=True).timestamp() for each in orders}
    return set()


def named_like_groups(names: Sequence[str]) -> list[str]:
    """The columns that are worth fetching from a columnar source, to see whether they repeat."""
    return [name for name in names if _GROUP_NAME.fullmatch(folded(name))][:_MOST_COLUMNS]


class GroupFinder:
    """Counts the values of the first rows, to tell which columns hold groups of them."""

    def __init__(self) -> None:
        self._rows = 0
        self._values: dict[str, Counter[object]] = defaultdict(Counter)
        self._with_answers: dict[str, set[int]] = defaultdict(set)
        self._answers: set[int] = set()

    def add(self, record: Mapping[str, object], roles: Mapping[str, str]) -> None:
        if self._rows == _MOST_ROWS:
            return
        self._rows += 1
        self._answers.add(answer := hash(str(record.get(roles.get("completion", "")))))
        for name, value in list(record.items())[:_MOST_COLUMNS]:
            is_short = isinstance(value, str) and len(value) <= _LONGEST_VALUE
            if name in roles.values() or is_blank(value) or not (is_short or type(value) is int):
                continue
            # Amounts and dates repeat too, so digits count only under the name of an id.
            if re.search(r"[^\W\d_T]", str(value)) or _GROUP_NAME.fullmatch(folded(name)):
                self._values[name][value] += 1
                self._with_answers[name].add(hash((value, answer)))

    def likely(self) -> dict[str, int]:
        found = {}
        for name, counts in self._values.items():
            repeated = sum(count for count in counts.values() if count > 1)
            is_the_answer = len(counts) == len(self._with_answers[name]) == len(self._answers)
            is_spread = max(counts.values()) <= _LARGEST_SHARE * self._rows
            is_many = len(counts) >= _FEWEST_GROUPS and 2 * repeated >= self._rows
            if is_many and is_spread and not is_the_answer:
                found[name] = len(counts)
        return found
