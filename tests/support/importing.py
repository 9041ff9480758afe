import shutil
from pathlib import Path

from ftmagic.importers.draft import Options
from ftmagic.importers.importer import import_file
from ftmagic.recipe.writing import read_values

SOURCES = Path(__file__).parents[1] / "importers" / "sources"


class Import:
    def __init__(self, name, text=None, **options):
        """Of a file in `SOURCES`, or of `text` under that name."""
        shutil.copy(SOURCES / "dataset_info.json", ".")
        Path(name).write_text((SOURCES / name).read_text() if text is None else text)
        self.result = import_file(name, Options(**options))
        self.values = read_values(self.result.recipe)

    def note(self, key):
        (note,) = (each for each in self.result.notes if each.key == key)
        return note

    def keys(self, fate):
        return [each.key for each in self.result.notes if each.fate == fate]


def source(name, **replacements):
    text = (SOURCES / name).read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text
