"""Which files a path, a folder or a pattern stands for, and image files as rows."""

import re
from pathlib import Path
from urllib.parse import unquote

from ftmagic.data.table import FILE, Records, Table
from ftmagic.messages import DataError, code, listing
from ftmagic.recipe.sources import matching_paths, why_absent
from ftmagic.serving.images import ENDINGS

_MARKDOWN = (".md", ".markdown")
_KINDS = {
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".xlsx", ".xlsm"), "Excel"),
    ".parquet": "Parquet",
    **dict.fromkeys((".txt", *_MARKDOWN), "text"),
}
_HELD_OUT_NAME = re.compile(
    r"(^|[\W_])(test|val|valid|validation|dev|eval)($|[\W_])", re.IGNORECASE
)
# Hidden files, and the lock beside a workbook that is open in Excel.
HIDDEN = (".", "~$")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_ABOUT_THEM = re.compile(r"readme|license|licence", re.IGNORECASE)


def file_kind(path: Path) -> str | None:
    if path.suffix.lower() != ".gz":
        return _KINDS.get(path.suffix.lower())
    inner = file_kind(path.with_suffix(""))
    return inner if inner in ("CSV", "JSON", "text") else None


def looks_held_out(name: str) -> bool:
    return bool(_HELD_OUT_NAME.search(name))


def is_markdown(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_MARKDOWN)


def list_files(name: str) -> tuple[list[Path], list[Path]]:
    """The files to read, and those that are passed over though they might hold rows."""
    matches = [Path(match) for match in matching_paths(name)]
    if not matches:
        raise DataError(*why_absent(name))
    if len(matches) == 1 and not matches[0].is_dir():
        files, unread = matches if file_kind(matches[0]) else [], list[Path]()
    elif len(matches) == 1:
        files, unread = _in_folder(matches[0])
    else:
        files, unread = _sorted_out({path: (path.name,) for path in matches})
    if not files:
        raise DataError(
            f"`{name}` is, or holds, no file that ftmagic reads.",
            f"Save the rows as {code(_KINDS, 'or', most=len(_KINDS))}.",
        )
    return files, unread


def partition_of(path: Path, name: str) -> dict[str, str | None]:
    """The `key=value` folders between a source and its file, as Spark and Arrow write them."""
    named = Path(name).expanduser().parts
    pairs = (part.partition("=") for part in path.parent.parts if part not in named)
    return {
        unquote(key): None if value == _NULL_PARTITION else unquote(value)
        for key, equals, value in pairs
        if key and equals and file_kind(path) != "text"
    }


def _sorted_out(parts_by_path: dict[Path, tuple[str, ...]]) -> tuple[list[Path], list[Path]]:
    files, unread = [], []
    for path, parts in parts_by_path.items():
        is_marked = any(part.startswith("_") and "=" not in part for part in parts)
        if not path.is_file() or any(part.startswith(HIDDEN) for part in parts):
            continue
        if file_kind(path) and not is_marked:
            files.append(path)
        elif file_kind(path) or not is_marked:  # the rest are Spark's markers
            unread.append(path)
    if any(file_kind(path) != "text" for path in files):  # beside tables, Markdown describes them
        unread += filter(is_markdown, files)
        files = [path for path in files if not is_markdown(path)]
    return files, sorted(unread)


def _in_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """Every data file in it, unless reading them all would be a mistake."""
    for log in folder.rglob("_delta_log"):
        cause = f"`{log.parent}` is a Delta table, whose files also hold rows that were deleted."
        raise DataError(cause, "Name that folder itself.")
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        cause = f"`{folder}` was written by `save_to_disk`."
        raise DataError(cause, "Read it with `datasets.load_from_disk`, and give `$variable`.")
    files, unread = _sorted_out({p: p.relative_to(folder).parts for p in sorted(folder.rglob("*"))})
    if len(kinds := sorted({str(file_kind(path)) for path in files})) > 1:
        fix = f"Choose with a pattern, such as `{folder}/*{files[0].suffix}`."
        raise DataError(f"`{folder}` holds {listing(kinds)} files.", fix)
    held_out = [path for path in files if looks_held_out(str(path.relative_to(folder)))]
    # A manual may well have a page on tests.
    if 0 < len(held_out) < len(files) and not any(map(is_markdown, files)):
        raise DataError(
            f"`{folder}` also holds `{held_out[0].relative_to(folder)}`, which looks held out.",
            "Name the training files in `data` and that one in `eval_data`. To train on all, "
            f"write `{folder}/**/*`.",
        )
    return files, unread


def list_images(name: str) -> tuple[list[Path], list[Path]]:
    """The images and the other files. None where any of those is a table or a document."""
    files = [Path(match) for match in matching_paths(name)]
    folder = files[0] if len(files) == 1 and files[0].is_dir() else None
    if folder:
        inner = sorted(path.relative_to(folder) for path in folder.rglob("*"))
        files = [folder / p for p in inner if not any(n.startswith(HIDDEN) for n in p.parts)]
    images, others = list[Path](), list[Path]()
    for path in filter(Path.is_file, files):
        (images if path.suffix.lower() in ENDINGS else others).append(path)
    tables = [path for path in others if file_kind(path)]
    # One README beside one folder of screenshots is a document.
    is_sorted = len({path.parent for path in images}) > 1
    if not all(is_sorted and _ABOUT_THEM.match(path.name) for path in tables):
        return [], []
    splits = {p.relative_to(folder).parts[0] for p in images if folder and p.parent != folder}
    if "train" in splits and (held_out := next(filter(looks_held_out, sorted(splits)), None)):
        raise DataError(
            f"`{folder}` also holds `{held_out}`, which looks held out.",
            "Name `train` in `data`, and that folder in `eval_data`.",
        )
    return images, [path for path in others if path not in tables]


def read_images(paths: list[Path], table: Table) -> Records:
    top, table.unit = Path(table.name).expanduser(), FILE
    table.part, table.files = f"{len(paths):,} images", paths
    is_sorted = len({path.parent for path in paths}) > 1 or paths[0].parent.parent == top
    for number, path in enumerate(paths):
        label = {"label": path.parent.name} if is_sorted and path.parent != top else {}
        yield number, {"image": str(path), **label}
