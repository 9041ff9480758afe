"""A teacher that answers the rows which a threshold holds back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from ftmagic.data.examples import training_rows
from ftmagic.labelling.answering import examples_to_show, teacher_of
from ftmagic.labelling.forms import AnswerForm, descriptions_of
from ftmagic.labelling.local import ModelTeacher, RunTeacher
from ftmagic.labelling.teacher import Lesson, Teacher
from ftmagic.messages import FtmagicError, RecipeError, code
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.runs.watch import Watch
from ftmagic.serving.gate import is_held_back
from ftmagic.serving.predictor import Example, Prediction

_ROWS_TO_CHOOSE_FROM = 20_000


@dataclass
class Fallback:
    teacher: Teacher
    model_name: str
    asked: int = 0
    answered: int = 0

    @classmethod
    def of(cls, run: Watch, named: object) -> "Fallback":
        """`named` is whatever a recipe's `teacher` takes. Its replies are stored as a teacher's."""
        recipe, path, name = run.recipe, run.folder.path, run.manifest.name
        form = AnswerForm(run.task, descriptions_of(recipe))
        output = path.parents[1] if path.parent.name == name else path
        try:
            own = PartialRecipe(teacher=named, hub_endpoint=recipe.hub_endpoint)
            if not own.teacher:
                raise FtmagicError("`fallback` names no teacher.", "Leave it out.")
            teacher = teacher_of(own, Lesson(form, recipe.system), output)
        except RecipeError as error:
            cause = error.findings[0]
            raise FtmagicError(f"`fallback` takes a teacher. {cause.message}", cause.fix) from None
        if isinstance(teacher, RunTeacher):
            _refuse_other_columns(run, teacher.run)
        # Training rows leave this machine only for the teacher that the recipe has sent them to.
        if isinstance(teacher, ModelTeacher) or own.teacher == recipe.teacher:
            rows = islice(training_rows(run.folder, run.facts), _ROWS_TO_CHOOSE_FROM)
            teacher.lesson = replace(teacher.lesson, examples=examples_to_show(rows, recipe))
        teacher.calls_left = own.teacher.call_limit
        return cls(teacher, name)

    def complete(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> list[Prediction]:
        held_back = [n for n, it in enumerate(predictions) if is_held_back(it)]
        replies = self.teacher.predict([examples[n] for n in held_back])
        self.asked += len(replies)
        self.answered += sum(each.text is not None for each in replies)
        completed = [
            each if each.text is None else replace(each, answered_by=self.model_name)
            for each in predictions
        ]
        for n, reply in zip(held_back, replies, strict=True):
            own = predictions[n]
            if reply.text is None:
                reason = f"{own.reason} The fallback gave no answer, because {reply.reason}."
                completed[n] = replace(own, reason=reason)
            else:  # the model's confidences say nothing about the fallback's answer
                kept = Prediction(reason=own.reason, best_guess=own.best_guess)
                completed[n] = replace(kept, text=reply.text, answered_by=self.teacher.name)
        return completed


def _refuse_other_columns(run: Watch, other: Watch) -> None:
    other.adapter()  # which says why, if nothing was trained
    if other.task.joined_columns != run.task.joined_columns:
        raise FtmagicError(
            f"The fallback reads {code(other.task.prompt_columns)}, and this run "
            f"{code(run.task.prompt_columns)}.",
            "Give a run that was trained on the same prompt columns.",
        )
