"""What there is to name in this notebook, for completion."""

import glob

from ftmagic.export import FORMATS


def runs(variables: dict[str, object]) -> list[str]:
    from ftmagic.runs.index import known_outputs

    stored = (path.parent for output in known_outputs() for path in output.glob("*/*/run.json"))
    labels = [(path.parent.name, f"{path.parent.name}/{path.name}") for path in stored]
    held = [f"${name}" for name in holding("Run", variables)]
    return [*held, *sorted(word for pair in labels for word in pair)]


def trainers(variables: dict[str, object]) -> list[str]:
    return holding("Trainer", variables)


def holding(class_name: str, variables: dict[str, object]) -> list[str]:
    return [
        name
        for name, value in variables.items()
        if name[:1] not in "_" and any(cls.__name__ == class_name for cls in type(value).__mro__)
    ]


def tables(variables: dict[str, object]) -> list[str]:
    from ftmagic.data.readers.objects import tables_in

    return tables_in(variables)


def table_variables(variables: dict[str, object]) -> list[str]:
    return [f"${name.removeprefix('$')}" for name in tables(variables)]


def form_subjects(variables: dict[str, object]) -> list[str]:
    return [*tables(variables), *runs(variables), *_files("yaml", "yml")]


def importable(_: dict[str, object]) -> list[str]:
    return [*_files("yaml", "yml"), *_files("py", "ipynb")]


def methods(_: dict[str, object]) -> list[str]:
    from ftmagic.methods import METHODS

    return list(METHODS)


def finding_ids(_: dict[str, object]) -> list[str]:
    from ftmagic.records.checks import CHECKS

    return sorted({check.id for check in CHECKS if check.can_be_ignored})


def export_formats(_: dict[str, object]) -> list[str]:
    return list(FORMATS)


def _files(*endings: str) -> list[str]:
    return sorted(name for ending in endings for name in glob.glob(f"*.{ending}"))  # noqa: PTH207
