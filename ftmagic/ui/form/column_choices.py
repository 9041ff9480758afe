"""The columns that the user has chosen, kept through any change of method, shape or source."""

from collections.abc import Iterable, Mapping
from itertools import product

from ftmagic.data.peek import Peek
from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.serving.cells import folded

# By a shape's first role, the roles that it may also have. They have no pickers.
_OPTIONAL = {
    "prompt": ("system", "input", "history", "tools"),
    "messages": ("system", "tools"),
    "image": ("system", "prompt"),
}


class ColumnChoices:
    def __init__(self) -> None:
        self._picks: list[tuple[str, str, str]] = []
        """Each a method, a role and its column; the newest first."""

    def pick(self, method: str, roles: Mapping[str, str], old: Mapping[str, str]) -> None:
        """Those in `old` are forgotten."""
        kept = [(m, r, name) for m, r, name in self._picks if (m, old.get(r)) != (method, name)]
        self._picks = [*((method, role, name) for role, name in roles.items()), *kept]

    def has_answer(self, seen: Peek) -> bool:
        return any(
            role in ("completion", "text") for role, _ in self._fitting(seen, DEFAULT_METHOD.name)
        )

    def roles(
        self, seen: Peek, method: str, spare: Iterable[str] = (), shape: tuple[str, ...] = ()
    ) -> dict[str, str]:
        """Those chosen, and the rest guessed. Of two that want one column, the older waits."""
        usual, picks = seen.recognised or seen.guess, self._fitting(seen, method)
        shapes = {each[0]: each for each in METHODS[method].rows.forms.values()}
        usual_shape = shapes[next((role for role in reversed(shapes) if role in usual), "prompt")]
        shape = shape or next((shapes[role] for role, _ in picks if role in shapes), usual_shape)
        allowed = (*shape, *_OPTIONAL.get(shape[0], ()))
        if shape == usual_shape and not any(role in allowed for role, _ in picks):
            return usual
        needed = [role for role in shape if role in usual or shape != usual_shape]
        rest = product(needed, [*spare, *usual.values(), *seen.names])
        roles: dict[str, str] = {}
        for role, name in (*picks, *usual.items(), *rest):
            if name in seen.names and name not in roles.values() and role in allowed:
                roles.setdefault(role, name)
        return {role: roles[role] for role in allowed if role in roles}

    def _fitting(self, seen: Peek, method: str) -> list[tuple[str, str]]:
        """For each method and role, the newest that this source has. This method's come first."""
        names = {folded(name): name for name in seen.names}
        newest: dict[tuple[str, str], tuple[str, str]] = {}
        for under, role, name in sorted(self._picks, key=lambda pick: pick[0] != method):
            if found := name if name in seen.names else names.get(folded(name)):
                newest.setdefault((under, role), (role, found))
        return list(newest.values())
