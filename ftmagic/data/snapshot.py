"""The copy of its rows that a run keeps: one JSON object a line, each with its place as `at`."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path

from ftmagic.data.rows import SourceRows
from ftmagic.data.table import MAX_ROW_CHARACTERS, NAME_THE_ENCODING, TOO_LONG
from ftmagic.messages import DataError, FtmagicError, columns_line
from ftmagic.methods import DEFAULT_METHOD, method_for
from ftmagic.methods.method import Method
from ftmagic.recipe.derived import eval_sources, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import SourceSummary
from ftmagic.records.files import digest_of, write_once
from ftmagic.records.folder import RunFolder
from ftmagic.serving.images import Picture
from ftmagic.serving.turns import Row, Tool, pictures_in

_PROGRESS_EVERY = 2000
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class OfAnotherMethod(DataError):
    """The rows are sound, and the recipe's `method` is at fault."""

    _default_id = "columns"


def write_snapshot(
    recipe: Recipe, folder: RunFolder, progress: Callable[[int], None]
) -> tuple[list[SourceSummary], str]:
    """Also returns a digest of the rows, which does not depend on where they came from."""
    summaries, written, digest = [], 0, hashlib.sha256()
    method = method_of(recipe)
    (folder.path / "data").mkdir(parents=True)
    for held_out, sources in ((False, recipe.data), (True, eval_sources(recipe))):
        if not sources:
            continue
        with folder.rows("eval" if held_out else "train").open("xb") as file:
            digest.update(b"\n")
            for source in sources:
                if held_out and source.weight:
                    raise DataError("`weight` has no meaning in `eval_data`.", "Remove it.")
                rows = SourceRows(source, recipe)
                for place, row in rows:
                    if ("chosen" in row) != (method.rows.kind == "pairs"):
                        raise _of_another_method(place, method, rows.summary())
                    _keep_pictures(row, place, method, folder)
                    keys = row.pop("unread_keys", None)
                    aside: Row = {"at": place, "unread_keys": keys} if keys else {"at": place}
                    line = encoded(row | aside, place)
                    file.write(line)
                    digest.update(_without_its_place(line))
                    written += 1
                    if written % _PROGRESS_EVERY == 0:
                        progress(written)
                summaries.append(rows.summary(held_out))
    return summaries, digest.hexdigest()


def _keep_pictures(row: Row, place: str, method: Method, folder: RunFolder) -> None:
    turns = [*row.get("messages", ()), *row.get("chosen", ()), *row.get("rejected", ())]
    for picture in pictures_in(turns):
        if "image" not in method.rows.roles:
            cause = f"{place} holds an image, and `method: {method.name}` does not take images."
            raise OfAnotherMethod(cause, f"Set `method: {DEFAULT_METHOD.name}`, which does.")
        if not (path := folder.images.parent / picture).exists():
            write_once(path, picture.content)


def digest_of_rows(folder: RunFolder) -> str:
    """As `write_snapshot` gave it."""
    digest = hashlib.sha256()
    for path in filter(Path.exists, (folder.rows("train"), folder.rows("eval"))):
        digest.update(b"\n")
        with path.open("rb") as file:
            for line in file:
                digest.update(_without_its_place(line))
    return digest.hexdigest()


def _without_its_place(line: bytes) -> bytes:
    return line.rpartition(b',"at":"')[0]


def read_snapshot(path: Path) -> Iterator[Row]:
    try:
        with path.open("rb") as file:
            for line in file:
                row = json.loads(line)
                for turn in row.get("messages", ()) if b'"images":' in line else ():
                    for index, name in enumerate(turn.get("images", ())):
                        turn["images"][index] = Picture(name, path.parent / name)
                yield row
    except (FileNotFoundError, ValueError):
        raise _damaged(path) from None


def refuse_missing_rows(folder: RunFolder, sources: list[SourceSummary]) -> None:
    """A copy that ends between two lines would read as fewer rows."""
    for held_out in {source.held_out for source in sources}:
        path, lines = folder.rows("eval" if held_out else "train"), 0
        with suppress(FileNotFoundError), path.open("rb") as file:
            lines = sum(line.endswith(b"\n") for line in file)
        if lines != sum(source.rows for source in sources if source.held_out == held_out):
            raise _damaged(path)


def holds_the_same_rows(kept: Path, fresh: Path) -> bool:
    """Wherever they came from."""
    with suppress(OSError, FtmagicError):
        if digest_of(kept) == digest_of(fresh):
            return True
        nothing: Row = {}
        pairs = zip_longest(read_snapshot(kept), read_snapshot(fresh), fillvalue=nothing)
        aside: Row = {"at": "", "unread_keys": []}
        return all(first | aside == second | aside for first, second in pairs)
    return False


def _damaged(path: Path) -> FtmagicError:
    message = f"The run's copy of its rows, `{path}`, is missing or damaged."
    return FtmagicError(message, "Run its cell again, which restores it.", id="run-unreadable")


def all_rows(folder: RunFolder) -> Iterator[Row]:
    held_out = read_snapshot(folder.rows("eval")) if folder.rows("eval").exists() else ()
    return chain(read_snapshot(folder.rows("train")), (row | {"eval": True} for row in held_out))


def shared_by_all(folder: RunFolder, system: str | None) -> tuple[str | None, list[Tool] | None]:
    """The system prompt and the tools that every training conversation has, if they all agree.

    `system` is the recipe's, which also stands where their system prompts differ.
    """
    systems: set[str | None] = set()
    tools: set[str] = set()
    for row in read_snapshot(folder.rows("train")):
        if turns := row.get("messages"):
            if len(systems) < 2:
                systems.add(turns[0]["content"] if turns[0]["role"] == "system" else system)
            if len(tools) < 2:
                tools.add(json.dumps(row.get("tools")))
    return (
        systems.pop() if len(systems) == 1 else system,
        json.loads(tools.pop()) if len(tools) == 1 else None,
    )


def encoded(row: Row, place: str) -> bytes:
    line = _encode(row)
    if len(line) > MAX_ROW_CHARACTERS:
        raise DataError(f"{place}: {TOO_LONG[0]}", TOO_LONG[1])
    try:
        return line.encode() + b"\n"
    except UnicodeEncodeError as error:
        if "\udc80" <= line[error.start] <= "\udcff":
            cause = f"{place}: a byte here is not in the encoding of the rest."
            raise DataError(cause, NAME_THE_ENCODING) from None
        raise DataError(
            f"{place}: the text holds half of a character, as when an emoji is cut in two.",
            "Remove the lone `\\ud...` escape.",
        ) from None


def _of_another_method(place: str, method: Method, source: SourceSummary) -> DataError:
    if method.rows.kind == "pairs":
        roles = {"prompt": "NAME", "chosen": "NAME", "rejected": "NAME"}
        return OfAnotherMethod(
            f"{place} has no better and worse answer, which `method: {method.name}` learns from.",
            f"Name their columns with `{columns_line(roles)}`, or remove `method`.",
        )
    columns = source.columns
    prompt = columns.get("messages") or columns.get("prompt")
    chosen = columns["chosen"]
    roles = {"prompt": prompt, "completion": chosen} if prompt else {"messages": chosen}
    return OfAnotherMethod(
        f"{source.name} holds preference pairs, and `method: {method.name}` takes one "
        "answer a row.",
        f"Add `method: {method_for('pairs').name}`. Or, to train on the chosen answers, add "
        f"`{columns_line(roles)}`{'' if method.is_supervised else ' and remove `method`'}.",
    )
