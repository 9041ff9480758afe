"""Which files a path, a folder or a pattern stands for."""

import re
from pathlib import Path

from ftmagic.recipe.paths import matching_paths, why_absent
from ftmagic.records.errors import DataError
from ftmagic.records.wording import code, listing

_KINDS = {
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".xlsx", ".xlsm"), "Excel"),
    ".parquet": "Parquet",
    ".txt": "text",
}
_HELD_OUT_NAME = re.compile(
    r"(^|[\W_])(test|val|valid|validation|dev|eval)($|[\W_])", re.IGNORECASE
)
# Hidden files, Spark's markers, and the lock beside a workbook that is open in Excel.
_NOT_DATA = (".", "_", "~$")


def file_kind(path: Path) -> str | None:
    if path.suffix.lower() != ".gz":
        return _KINDS.get(path.suffix.lower())
    inner = file_kind(path.with_suffix(""))
    return inner if inner in ("CSV", "JSON", "text") else None


def looks_held_out(name: str) -> bool:
    return bool(_HELD_OUT_NAME.search(name))


def list_files(name: str) -> list[Path]:
    matches = [Path(match) for match in matching_paths(name)]
    if not matches:
        raise DataError(*why_absent(name))
    if len(matches) == 1 and not matches[0].is_dir():
        files = matches if file_kind(matches[0]) else []
    elif len(matches) == 1:
        files = _in_folder(matches[0])
    else:
        files = [path for path in matches if _is_data(path, Path(path.name))]
    if not files:
        raise DataError(
            f"`{name}` is, or holds, no file that ftmagic reads.",
            f"Save the rows as {code(_KINDS, 'or')}.",
        )
    return files


def _is_data(path: Path, relative: Path) -> bool:
    is_hidden = any(part.startswith(_NOT_DATA) for part in relative.parts)
    return path.is_file() and file_kind(path) is not None and not is_hidden


def _in_folder(folder: Path) -> list[Path]:
    """Every data file in it, unless reading them all would be a mistake."""
    if (folder / "_delta_log").exists():
        cause = f"`{folder}` is a Delta table, whose files also hold rows that were deleted."
        raise DataError(cause, "Read it with Spark, and give `$variable` or `table:NAME`.")
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        cause = f"`{folder}` was written by `save_to_disk`."
        raise DataError(cause, "Read it with `datasets.load_from_disk`, and give `$variable`.")
    files = sorted(path for path in folder.rglob("*") if _is_data(path, path.relative_to(folder)))
    if len(kinds := sorted({str(file_kind(path)) for path in files})) > 1:
        fix = f"Choose with a pattern, such as `{folder}/*{files[0].suffix}`."
        raise DataError(f"`{folder}` holds {listing(kinds)} files.", fix)
    held_out = [path for path in files if looks_held_out(str(path.relative_to(folder)))]
    if 0 < len(held_out) < len(files):
        raise DataError(
            f"`{folder}` also holds `{held_out[0].relative_to(folder)}`, which looks held out.",
            "Name the training files in `data` and that one in `eval_data`. To train on all, "
            f"write `{folder}/**/*`.",
        )
    return files
