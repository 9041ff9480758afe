"""Finding runs again, after the variables that held them have gone."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from ftmagic.host.storage import default_output
from ftmagic.host.survey import detect_runtime, read_signals
from ftmagic.messages import Finding, FtmagicError, code, did_you_mean, shortened
from ftmagic.records.folder import RunFolder
from ftmagic.runs.watch import Watch


def remember_output(output: Path) -> None:
    """Note an output folder for this working directory, so that one project's `run` is not
    another's."""
    with suppress(OSError):  # a read-only home costs only the lookup by name
        _notes().mkdir(parents=True, exist_ok=True)
        (_notes() / _digest(output)).write_bytes(os.fsencode(output))


def known_outputs() -> list[Path]:
    noted = [Path(os.fsdecode(note.read_bytes())) for note in _notes().glob("*")]
    return list(dict.fromkeys([default_output(detect_runtime(read_signals()).name), *noted]))


def address_of(folder: Path) -> str:
    """The shortest text by which `find_runs` finds the run in `folder` and no other."""
    label = RunFolder(folder).label
    return label if _runs_at(_places(label)) == [folder] else str(folder)


def runs_under(outputs: list[Path], pattern: str, unreadable: list[Finding]) -> list[Watch]:
    """The most recently started first. Why a run cannot be read is added to `unreadable`."""
    watches = []
    for folder in (RunFolder(path) for output in outputs for path in output.glob(pattern)):
        try:
            watches.append(Watch(folder))
        except FtmagicError as error:
            if folder.attempt_numbers():
                unreadable += error.findings
    return sorted(watches, key=lambda each: -each.request.at)


def find_runs(name_or_path: str | os.PathLike[str], unreadable: list[Finding]) -> list[Watch]:
    """A run's folder, the folder of all runs of a name, a name, or `NAME/ID`."""
    asked = os.fspath(name_or_path)
    if not asked.strip():  # as from a shell variable that is not set
        raise FtmagicError("The run's name is empty.", "Give its name, `NAME/ID` or its folder.")
    places = _places(asked)
    exact = _runs_at(places)
    watches = [Watch(RunFolder(place)) for place in exact]
    watches += runs_under([place for place in places if place not in exact], "*", unreadable)
    if watches:
        return sorted(watches, key=lambda each: -each.request.at)
    for each in unreadable:
        raise FtmagicError(each.message, each.fix, id=each.id, evidence=each.evidence)
    stored = (path for output in known_outputs() for path in output.glob("*/*/run.json"))
    names = sorted({path.parent.parent.name for path in stored})
    listed = f"The runs here are {code(names)}. " if names else ""
    raise FtmagicError(
        f"No run is named `{shortened(asked, 200)}`.",
        did_you_mean(asked, names) or f"{listed}For one from elsewhere, give `OUTPUT/NAME`.",
        id="run-unreadable",
    )


def _places(asked: str) -> list[Path]:
    """The folders that `asked` can mean, each once. Only a plain name is looked up in outputs."""
    places = [Path(asked).expanduser().absolute()]
    if not {"", ".", ".."} & set(asked.removesuffix("/").split("/")):
        places = [*(output / asked for output in known_outputs()), *places]
    if "/" in asked:  # an id, in any case
        places += [place.parent / place.name.lower() for place in places]
    unique: list[Path] = []
    for place in filter(os.path.isdir, places):  # which takes a name of any length
        if not any(map(place.samefile, unique)):
            unique.append(place)
    return unique


def _runs_at(places: list[Path]) -> list[Path]:
    return [place for place in places if RunFolder(place).exists]


def _notes() -> Path:
    return user_state_path("ftmagic") / "outputs" / _digest(Path.cwd())


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
