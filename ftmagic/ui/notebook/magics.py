"""`%%finetune` and `%finetune`. The API is imported on first use, so that loading is instant."""

import argparse
import inspect
import keyword
import operator
import re
import shlex
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from ftmagic.export import ALL_FORMATS
from ftmagic.ui.commands import (
    commands_in,
    evaluate_options,
    export_options,
    help_in_a_notebook,
    predict_options,
    threshold_options,
)
from ftmagic.ui.notebook.lines import is_python, read_cell_line, read_chat_flags, read_command


@magics_class
class FinetuneMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._latest_form: Any = None
        self._forms: dict[object, Any] = {}
        """Those of this kernel's forms, by their cells."""

    @no_var_expand
    @cell_magic("finetune")
    def finetune_cell(self, line: str, cell: str) -> Any:
        """
        %%finetune router
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        data:
          - {prompt: I was charged twice., completion: billing}
          - {prompt: My parcel is late., completion: delivery}

        Fine-tune a language model, and see before the first step that it will work. For your own
        rows write `data: $tickets`, and `columns: {prompt: text, completion: category}`.

        Usage: %%finetune [NAME] [FLAGS]

          NAME          the variable that gets the Run or the Report (default: run)
          --plan        stop before any weights are downloaded
          --gpu NAME    with --plan, for a card that is not here, such as T4 or A100
          --check       stop after the trial step
          --background  return at once; the run outlives the kernel
          --fresh       start anew; without it, the cell shows, joins or resumes its earlier run
          --python      the body is your own training code: run it guarded, with the panel first
          --ignore IDS  with --python, findings to let pass

        The body is a recipe in YAML. Only `data` is required, and a whole value
        `$name` is that notebook variable. Tab completes keys and values. `%finetune` alone opens
        a form, and `%%finetune explain` explains a pasted error.
        """
        __tracebackhide__ = True
        command, _, rest = line.strip().partition(" ")
        if command == "explain" or (command == "chat" and rest.strip()[:1] not in ("", "-")):
            return self.finetune_line(f"{command} {rest} \n{cell}")
        arguments = read_cell_line(line)
        name = arguments.name
        if arguments.help:
            return self._print_help()
        if name and (not name.isidentifier() or keyword.iskeyword(name)):
            raise UsageError(f"`{name}` cannot name a variable. Use letters, digits and `_`.")
        if arguments.mode == "python":
            from ftmagic.ui.notebook.own_code import run_guarded

            return run_guarded(self.shell, cell, name, arguments.ignore)
        return self._run_recipe(cell, name or "run", arguments)

    @no_var_expand
    @line_magic("finetune")
    def finetune_line(self, line: str) -> Any:
        command, _, rest = (line.strip() or "form").partition(" ")
        if command in ("-h", "--help"):
            return self._print_help()
        if command not in commands_in("notebook"):
            raise UsageError(
                f"`{command}` is no command. To train, begin a cell with `%%finetune`, with two "
                f"percent signs.\n{inspect.getdoc(self.finetune_line)}"
            )
        if command in ("explain", "chat"):  # their text is not arguments, and need not pair quotes
            return getattr(self, f"_{command}")(rest)
        arguments = read_command(command, rest)
        return self._print_help() if arguments.help else getattr(self, f"_{command}")(arguments)

    finetune_line.__doc__ = (
        f"Open the form, or with a command:\n\n{help_in_a_notebook()}\n\n"
        "NAME is a run's name, `NAME/ID` or its folder, and `$name` the run in that variable.\n"
        "DATA is a file or a `$table`."
    )

    def _run_recipe(self, cell: str, name: str, arguments: argparse.Namespace) -> None:
        from ftmagic.messages import RecipeError
        from ftmagic.recipe.derived import eval_sources
        from ftmagic.recipe.recipe import Recipe

        variables = self.shell.user_ns
        try:
            recipe = Recipe.from_yaml(f"\n{cell}\n", variables)  # line 1 is the magic's own
        except RecipeError:
            if not is_python(cell):
                raise
            cure = "To run your own training code under the checks, write `%%finetune --python`."
            raise RecipeError("This cell holds Python, and not a recipe.", cure) from None
        if any(source.label == f"${name}" for source in (*recipe.data, *eval_sources(recipe))):
            raise UsageError(f"The run would replace your data in `{name}`. Give it another name.")

        from ftmagic.api.finetune import carry_out
        from ftmagic.api.views.front_end import view_for_here

        view = view_for_here(keeps_panel=True)
        goal: Any = arguments.mode if arguments.mode in ("plan", "check") else "train"
        options = {"background": arguments.mode == "background", "fresh": arguments.fresh}
        carry_out(recipe, goal, name, view, gpu=arguments.gpu, variables=variables, **options)

    def _form(self, arguments: argparse.Namespace) -> Any:
        from ftmagic.api.views.front_end import has_front_end

        if not has_front_end():
            print("The form needs a notebook. Here, write a cell:\n")
            return self._print_help()
        from ftmagic.ui.form.draft import open_draft
        from ftmagic.ui.form.form import Form

        # A cell that is run again replaces its form, and the new one takes over the name.
        cell = self.shell.kernel.get_parent().get("metadata", {}).get("cellId") or object()
        replaced = self._forms.pop(cell, None)
        taken = {each.draft.name for each in self._forms.values()}
        usual_name = replaced and replaced.draft.name
        draft = open_draft(arguments.subject, self.shell.user_ns, taken, usual_name)
        self._forms[cell] = self._latest_form = Form(draft)
        self.shell.events.register("post_run_cell", self.after_cell)
        return self._latest_form.display()

    def after_cell(self, result: object = None) -> None:
        for form in self._forms.values():
            form.look_again()

    def _cell(self, arguments: argparse.Namespace) -> None:
        if not self._latest_form:
            raise UsageError("No form has written a cell yet. `%finetune` opens one.")
        self._latest_form.editor.apply()
        cell = self._latest_form.draft.cell().rstrip("\n")
        self.shell.set_next_input(cell)
        print(cell)  # for a host that takes no cell from its kernel

    def _import(self, arguments: argparse.Namespace) -> object:
        from ftmagic.api.views.imported import ImportView
        from ftmagic.importers.draft import Options
        from ftmagic.importers.importer import import_file

        view = ImportView(import_file(arguments.file, Options(arguments.devices, arguments.method)))
        if not view.code:  # which must come first, and only one cell can be sent
            self.shell.set_next_input(view.cell.rstrip("\n"))
        return view

    def _env(self, arguments: argparse.Namespace) -> object:
        from ftmagic.api.reports import environment

        return environment()

    def _doctor(self, arguments: argparse.Namespace) -> object:
        from ftmagic.api.finetune import check

        if not arguments.trainer:
            return check(ignore=arguments.ignore)
        first, _, attributes = arguments.trainer.removeprefix("$").partition(".")
        try:
            trainer = self.shell.user_ns[first]
            trainer = operator.attrgetter(attributes)(trainer) if attributes else trainer
        except (KeyError, AttributeError):
            trainer = None
        if trainer is None:
            raise UsageError(f"No trainer is named `{arguments.trainer}`. Build it first.")
        return check(trainer, ignore=arguments.ignore)

    def _explain(self, text: str) -> object:
        from ftmagic.api.troubleshooting import explain

        return explain(self.shell, text.strip())

    def _guard(self, arguments: argparse.Namespace) -> object:
        from ftmagic.ui.notebook.own_code import switch_guard

        return switch_guard(self.shell, arguments.switch, arguments.ignore)

    def _free(self, arguments: argparse.Namespace) -> object:
        from ftmagic.api.troubleshooting import free

        return free(self.shell)

    def _runs(self, arguments: argparse.Namespace) -> Any:
        from ftmagic.api.listing import show_runs
        from ftmagic.api.views.front_end import is_watched

        shown, listed = show_runs([each for name in arguments.runs for each in self._all(name)])
        if len(listed) < 2 or not is_watched():
            return shown
        from IPython.display import display

        from ftmagic.ui.notebook.run_picker import RunPicker

        display(shown)
        return RunPicker(listed).display()

    def _attach(self, arguments: argparse.Namespace) -> None:
        from ftmagic.api.run import follow_run

        follow_run(self._bound(arguments.run), keeps_panel=True, background=arguments.background)

    def _resume(self, arguments: argparse.Namespace) -> None:
        self._bound(arguments.run).resume(arguments.model, background=arguments.background)

    def _bound(self, name: str) -> Any:
        """The run, bound to its name unless that variable holds something else."""
        from ftmagic.api.reports import Report
        from ftmagic.api.run import Run, variable_for

        run = self._named(name)
        held = self.shell.user_ns.get(variable := variable_for(run.name), run)
        if isinstance(held, Report) or (isinstance(held, Run) and held.name == run.name):
            self.shell.user_ns[variable] = run
        return run

    def _delete(self, arguments: argparse.Namespace) -> None:
        from ftmagic.api.listing import delete_run

        delete_run(self._all(arguments.run))

    def _stop(self, arguments: argparse.Namespace) -> object:
        from ftmagic.api.listing import stop_runs
        from ftmagic.api.run import variable_for

        run = stop_runs(self._all(arguments.run))
        self.shell.user_ns.setdefault(variable_for(run.name), run)  # which its next steps name
        return run

    def _evaluate(self, arguments: argparse.Namespace) -> object:
        data = arguments.data and self._data(arguments.data)
        return self._named(arguments.run).evaluate(data, **evaluate_options(arguments, self._named))

    def _predict(self, arguments: argparse.Namespace) -> object:
        run = self._named(arguments.run, arguments.model)
        options = predict_options(self._with_variables(arguments), self._named)
        return run.predict(self._data(arguments.source), **options)

    def _threshold(self, arguments: argparse.Namespace) -> object:
        data = arguments.data and self._data(arguments.data)
        return self._named(arguments.run).threshold(data=data, **threshold_options(arguments))

    def _with_variables(self, arguments: argparse.Namespace) -> argparse.Namespace:
        for name in ("threshold", "fallback"):
            if (given := getattr(arguments, name, None) or "").startswith("$"):
                setattr(arguments, name, self._data(given))
        return arguments

    def _data(self, name: str) -> object:
        if not name.startswith("$"):
            return {"source": name}
        if (data := self.shell.user_ns.get(name[1:])) is None:
            raise UsageError(f"No variable is named `{name[1:]}`.")
        return data

    def _chat(self, text: str) -> object:
        from ftmagic.ui.notebook.chat import chat

        is_nameless = text.strip().startswith(("'", '"', "--"))
        name, _, message = ("", "", text) if is_nameless else text.strip().partition(" ")
        options, message = read_chat_flags(message)
        if "tools" in options:
            options["tools"] = self._data(f"${options['tools'].removeprefix('$')}")
        # IPython takes a line that ends in `?` for a call for help, so a question needs quotes.
        quoted = re.fullmatch(r"([\"'])(.*)\1", message.strip(), re.DOTALL)
        message = quoted[2] if quoted else message.strip()
        return chat(self._named(name or self._only_run()), message, options)

    def _export(self, arguments: argparse.Namespace) -> object:
        from ftmagic.messages import code, did_you_mean

        if (format := arguments.format) not in ALL_FORMATS and not arguments.to:
            line = f"%finetune export {arguments.run} merged {shlex.quote(format)}"
            cure = did_you_mean(format, ALL_FORMATS) or f"For a folder, write `{line}`."
            raise UsageError(f"`{format}` is not one of the formats, {code(ALL_FORMATS)}. {cure}")
        options = export_options(self._with_variables(arguments))
        return self._named(arguments.run, arguments.model).export(**options)

    def _named(self, name: str, model: str | None = None) -> Any:
        from ftmagic.ui.run_arguments import one_run

        return one_run(name, self.shell.user_ns, model)

    def _all(self, name: str) -> list[Any]:
        from ftmagic.ui.run_arguments import all_runs

        return all_runs(name, self.shell.user_ns)

    def _only_run(self) -> str:
        from ftmagic.messages import code
        from ftmagic.ui.notebook.suggestions import holding

        names = [f"${name}" for name in holding("Run", self.shell.user_ns)]
        if len(names) > 1 and "$run" not in names:
            raise UsageError(f'Name the run, {code(names, "or")}: `%finetune chat NAME "MESSAGE"`.')
        return names[0] if len(names) == 1 else "$run" if names else "run"

    def _print_help(self) -> None:
        print(*map(inspect.getdoc, (self.finetune_cell, self.finetune_line)), sep="\n\n")
