"""What a recipe takes from the script's own code, and how it names that."""

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path

from ftmagic.importers.draft import Draft
from ftmagic.importers.python.excerpt import excerpt
from ftmagic.importers.python.values import Call, Function, Symbol
from ftmagic.importers.source_keys import Keys
from ftmagic.recipe.writing import Variable

_TEXT_COLUMN = re.compile(r"""["']text["']\s*(:|\]\s*=)""")


@dataclass
class Needs:
    """In a notebook they are variables. A recipe file finds them through the file of code."""

    draft: Draft
    trainer: Call
    _names: set[str] = field(default_factory=set)
    _assignments: list[str] = field(default_factory=list)
    _saving: list[str] = field(default_factory=list)

    def rows(self, keys: Keys, key: str, to: str, code: str) -> None:
        if not code:
            keys.leave_open(key, to)
            return
        name = self._named(code, "train_rows" if to == "data" else "eval_rows")
        source: str | Variable = Variable(name)
        if file := self.draft.options.code_file:
            source = f"{Path(file).with_suffix('')}.{to}.jsonl"
            self._saving.append(f"    {name}.to_json({source!r})")
        why = f"Run `{file}` once, to write it." if file else "Run the script's code first."
        keys.say(key, "translated", f"{self.draft.set(to, source)}. {why}")

    def rewards(self, keys: Keys) -> None:
        entry = keys.entry("reward_funcs")
        if not entry:
            self.draft.leave_open("rewards", "The script names no reward function.")
            return
        is_list = isinstance(entry.value, list)
        labels: list[str | Variable] = []
        for index, function in enumerate(entry.value if is_list else [entry.value]):
            if isinstance(function, Symbol) and function.path.startswith("trl."):
                labels.append(":".join(function.path.rsplit(".", 1)))
                continue
            if isinstance(function, str) or not entry.code:
                keys.leave_open("reward_funcs", "rewards", "A reward is a named function here.")
                return
            own = getattr(function.node, "name", "") if isinstance(function, Function) else ""
            is_in_reach = own and any(each.node is function.node for each in self.trainer.before)
            code = own if is_in_reach else _element(entry.code, index) if is_list else entry.code
            name, file = self._named(code, f"reward_{index + 1}"), self.draft.options.code_file
            labels.append(f"{file}:{name}" if file else Variable(name))
        keys.say("reward_funcs", "translated", f"{self.draft.set('rewards', labels)}.")

    def makes_a_text_column(self) -> bool:
        return bool(_TEXT_COLUMN.search(self.code()))

    def code(self) -> str:
        code = excerpt(self.trainer.before, self._assignments, self._names, self.draft.get("model"))
        saving = ['\nif __name__ == "__main__":', *self._saving] if self._saving else []
        return "\n".join([code, *saving])

    def _named(self, code: str, otherwise: str) -> str:
        name = code if code.isidentifier() else otherwise
        self._names.add(name)
        self._assignments += [f"{name} = {code}"] * (name != code)
        return name


def _element(code: str, index: int) -> str:
    listed = ast.parse(code, mode="eval").body
    is_written_out = isinstance(listed, ast.List | ast.Tuple)
    return ast.unparse(listed.elts[index]) if is_written_out else f"({code})[{index}]"  # type: ignore[attr-defined]
