"""What there is to name in this notebook, for completion."""

import glob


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


def recipe_files() -> list[str]:
    return sorted(glob.glob("*.yaml") + glob.glob("*.yml"))  # noqa: PTH207


def importable_files() -> list[str]:
    return [*recipe_files(), *sorted(glob.glob("*.py") + glob.glob("*.ipynb"))]  # noqa: PTH207


def finding_ids() -> list[str]:
    from ftmagic.records.checks import CHECKS

    return sorted({check.id for check in CHECKS if check.can_be_ignored})


def export_formats() -> tuple[str, ...]:
    from ftmagic.export import FORMATS

    return tuple(FORMATS)
