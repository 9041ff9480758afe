"""Which runs a command's argument means: `NAME` those of that name, and `$name` a variable's."""

import os
from collections.abc import Mapping

from IPython.core.error import UsageError

from ftmagic.api.run import Run, open_run
from ftmagic.messages import FtmagicError
from ftmagic.runs.index import find_runs, known_outputs


def one_run(argument: str, variables: Mapping[str, object], model: str | None = None) -> Run:
    """The run that is meant.

    Of several with a name, that is the one that the variable of that name holds.
    """
    held = _held(argument, variables)
    return held if held and not model else open_run(held or argument, model=model)


def all_runs(argument: str, variables: Mapping[str, object]) -> list[str | os.PathLike[str]]:
    """What `find_runs` is to be asked for."""
    if not (held := _held(argument, variables)):
        return [argument]
    if argument.startswith("$"):
        return [held]
    outputs = (output / argument for output in known_outputs())
    return [held, *(place for place in outputs if any(place.glob("*/run.json")))]


def _held(argument: str, variables: Mapping[str, object]) -> Run | None:
    held = variables.get(name := argument.removeprefix("$"))
    if argument.startswith("$"):
        if not isinstance(held, Run):
            cure = f"For the run that is named so, write `{name}`."
            raise UsageError(f"No variable `{name}` holds a run. {cure}")
        return held
    if not isinstance(held, Run) or held.status == "deleted":
        return None
    if held.name == name:
        return held
    try:
        find_runs(name, [])
    except FtmagicError:
        raise UsageError(
            f"No run is named `{name}`. The variable `{name}` holds the run `{held.name}`: for "
            f"that one, write `${name}`."
        ) from None
    return None
