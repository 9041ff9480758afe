"""Image files as rows. Each has the name of its folder as its label."""

import re
from pathlib import Path

from ftmagic.data.files import HIDDEN, file_kind, looks_held_out
from ftmagic.data.table import FILE, Records, Table
from ftmagic.messages import DataError
from ftmagic.recipe.paths import matching_paths
from ftmagic.serving.images import ENDINGS

_ABOUT_THEM = re.compile(r"readme|license|licence", re.IGNORECASE)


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
