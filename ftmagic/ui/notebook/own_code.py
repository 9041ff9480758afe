"""The user's own Python under a guard: one cell, or every cell."""

import ast
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ftmagic.api.guarding import Guard, hide_new_variables
from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.rendering import Note
from ftmagic.messages import code

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


# Here and not on the magics, which `%reload_ext` makes anew.
_notebook_guard: Guard | None = None


def run_guarded(
    shell: "InteractiveShell", cell: str, name: str | None, ignore: Iterable[str]
) -> Any:
    """Run the cell under a guard, as it would run without the magic, down to showing its last
    value."""
    __tracebackhide__ = True
    # Behind the magic's line and the empty ones that IPython strips, so that numbers stay.
    source = "\n" * (1 + len(cell) - len(cell.lstrip("\n"))) + shell.transform_cell(cell)
    file_name = shell.compile.cache(source, shell.execution_count, raw_code=source)
    tree = shell.transform_ast(shell.compile.ast_parse(source, file_name))
    is_shown = tree.body and not source.rstrip().endswith(";")
    last = tree.body.pop() if is_shown and isinstance(tree.body[-1], ast.Expr) else None
    guard = Guard(ignore)
    try:
        with guard:
            exec(shell.compile(tree, file_name, "exec"), shell.user_global_ns, shell.user_ns)
            if last:
                value = shell.compile(ast.Expression(last.value), file_name, "eval")
                return eval(value, shell.user_global_ns, shell.user_ns)
            return None
    finally:
        if name:
            shell.user_ns[name] = guard.report


def switch_guard(shell: "InteractiveShell", switch: str | None, ignore: Iterable[str]) -> Note:
    global _notebook_guard
    if switch:
        # The new one first, so that nothing is put back in between.
        before, _notebook_guard = _notebook_guard, Guard(ignore) if switch == "on" else None
        if _notebook_guard:
            _notebook_guard.__enter__()
        if before:
            before.__exit__()
            shell.events.unregister("pre_run_cell", _before_cell)
        if _notebook_guard:
            shell.events.register("pre_run_cell", _before_cell)
    if not _notebook_guard:
        return Note(Verdict("quiet", "Guard off", "The notebook is as it was."))
    passing = f" It lets {code(ids)} pass." if (ids := _notebook_guard._ignore) else ""
    sentence = "Every `train()` shows the panel first, until `%finetune guard off`."
    return Note(Verdict("ok", "Guard on", sentence + passing))


def _before_cell(info: object = None) -> None:
    hide_new_variables()
