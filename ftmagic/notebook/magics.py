"""`%%finetune` and `%finetune`. The API is imported on first use, so that loading is instant."""

import argparse
import inspect
import keyword
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

# The cell's first line is the magic's own.
_FIRST_BODY_LINE = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")

    def read(self, line: str) -> argparse.Namespace:
        try:
            return self.parse_args(shlex.split(line, comments=True))
        except ValueError as error:
            self.error(str(error))


def _cell_parser() -> _Parser:
    # argparse applies % formatting to the usage line, so its percent signs are doubled.
    parser = _Parser(usage="%%%%finetune [NAME] [--plan | --check]", add_help=False)
    parser.add_argument("name", nargs="?", default="run")
    parser.add_argument("-h", "--help", action="store_true")
    goals = parser.add_mutually_exclusive_group()
    for goal in ("plan", "check"):
        goals.add_argument(f"--{goal}", dest="goal", action="store_const", const=goal)
    return parser


@magics_class
class FinetuneMagics(Magics):
    @no_var_expand
    @cell_magic("finetune")
    def finetune_cell(self, line: str, cell: str) -> None:
        """Fine-tune a language model, and see before the first step that it will work.

            %%finetune router
            model: HuggingFaceTB/SmolLM2-135M-Instruct
            data: $tickets
            columns: {prompt: text, completion: category}

        Usage: %%finetune [NAME] [--plan | --check]

          NAME      the variable that gets the Run, or with a flag the Report (default: run)
          --plan    stop before any weights are downloaded
          --check   stop after the trial step

        The body is a recipe in YAML. Only `model` and `data` are required, and a whole value
        `$name` is that notebook variable. `%finetune env` describes this host.
        """
        arguments = _cell_parser().read(line)
        if arguments.help:
            self._print_help()
            return
        name, variables = arguments.name, self.shell.user_ns
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"`{name}` cannot name a variable. Use letters, digits and `_`.")

        from ftmagic.recipe.schema import Recipe

        recipe = Recipe.from_yaml(f"{cell}\n", variables, first_line=_FIRST_BODY_LINE)
        if any(source.label == f"${name}" for source in (*recipe.data, *recipe.eval_sources)):
            raise UsageError(f"The run would replace your data in `{name}`. Give it another name.")

        from ftmagic.api.finetune import carry_out
        from ftmagic.api.run import Interrupted, RunError
        from ftmagic.views.live import view_for_here

        view = view_for_here(name, keeps_panel=True)
        try:
            variables[name] = carry_out(recipe, arguments.goal or "train", name, view)
        except (RunError, Interrupted) as error:
            # Bound all the same, or later cells would go on using an earlier run.
            variables[name] = error.result
            raise

    @no_var_expand
    @line_magic("finetune")
    def finetune_line(self, line: str) -> Any:
        """Usage: %finetune env

          env   the runtime, with its evidence, and what it has set that matters to training

        To train, start a cell with `%%finetune`.
        """
        parser = _Parser(
            usage="%%finetune env (to train, start a cell with %%%%finetune)", add_help=False
        )
        parser.add_argument("command", nargs="?", choices=["env"])
        parser.add_argument("-h", "--help", action="store_true")
        arguments = parser.read(line)
        if arguments.help or not arguments.command:
            return self._print_help()

        from ftmagic.api.environment import environment

        return environment()

    def _print_help(self) -> None:
        print(inspect.getdoc(self.finetune_cell))
