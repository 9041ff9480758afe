"""A merged model, packed as an MLflow model with a signature."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from ftmagic.data.chat import opening_ids
from ftmagic.data.questions import Question
from ftmagic.host.environ import restored_environment
from ftmagic.host.stale import installed_version
from ftmagic.inference.exports.servers import Server, started
from ftmagic.inference.exports.trying import Program, Served, as_openai_has_it, turns_of
from ftmagic.inference.predictor import Predictor
from ftmagic.records.examples import Encoded, message
from ftmagic.records.pictures import PLACE

_BATCH_PROMPTS, _BATCH_IMAGES = 16, 4
_PINNED = ("torch", "transformers")
# MLflow adds itself at its own version, and limits these. The host's may lie outside its limits.
_UNPINNED = ("jinja2", "pandas", "psutil")


def as_one_request(question: Question) -> Question:
    """A text, after an image if there is one."""
    if not question.pictures or isinstance(question.prompt, str):
        return Question(question.shown, question.reference)
    turn = message("user", PLACE + question.prompt[-1]["content"].replace(PLACE, ""))
    turn["images"] = question.pictures[:1]
    return Question([turn], question.reference)


def serving_settings(tuned: Predictor, dtype: str, trust_remote_code: bool) -> dict[str, object]:
    template = tuned.data.template
    return {
        "conversations": bool(tuned.data.conversations),
        "opening": tuned.tokenizer.bos_token if opening_ids(tuned.tokenizer) else "",
        "answer_opening": template.answer_opening,
        "stop_ids": template.stop_ids,
        "max_new_tokens": tuned.usual_new_tokens,
        "context": tuned.context,
        "batch_size": _BATCH_IMAGES if tuned.seeing else _BATCH_PROMPTS,
        "sees": bool(tuned.seeing),
        "dtype": dtype,
        "trust_remote_code": trust_remote_code,
    }


@contextmanager
def quiet_mlflow() -> Iterator[None]:
    """Without its advice on signatures, which the model has, and its bar for a local copy."""
    with restored_environment(), warnings.catch_warnings(record=True):
        os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
        yield


@quiet_mlflow()
def save_pyfunc(merged: Path, settings: dict[str, object], folder: Path) -> None:
    import mlflow
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, llm

    # Unnamed, so that a list or any one column will do. Unity Catalog wants the outputs too.
    text = Schema([ColSpec("string")])
    length = ParamSchema([ParamSpec("max_new_tokens", "long", settings["max_new_tokens"])])
    about: dict[str, object] = {
        "signature": ModelSignature(_as_this_mlflow_takes(text), text, length)
    }
    if settings["sees"]:
        columns = [ColSpec("binary", "image", False), ColSpec("string", "prompt", False)]
        about = {"signature": ModelSignature(Schema(columns), text, length)}
    if settings["speaks_chat"]:
        # Not a `ChatModel`, which takes a request without a temperature for one of 1.
        signature = ModelSignature(llm.CHAT_MODEL_INPUT_SCHEMA, llm.CHAT_MODEL_OUTPUT_SCHEMA)
        # The task that a `ChatModel` has. `llm/v1/chat` is that of MLflow's transformers flavour.
        about = {"signature": signature, "metadata": {"task": "agent/v1/chat"}}
    mlflow.pyfunc.save_model(
        str(folder),
        python_model=str(Path(__file__).with_name("pyfunc_model.py")),
        artifacts={"model": str(merged)},
        model_config=settings,
        **about,
        # Without a build's tag, such as `+cpu`, which no index has.
        pip_requirements=[
            *(f"{name}=={version(name).partition('+')[0]}" for name in _PINNED),
            *_UNPINNED,
            *filter(installed_version, ("pillow", "torchvision") if settings["sees"] else ()),
        ],
    )


def _as_this_mlflow_takes(text: object) -> Any:
    """MLflow from before pandas 3 refuses that version's text as a `string` column."""
    from mlflow.exceptions import MlflowException
    from mlflow.models import validate_schema
    from mlflow.types.schema import AnyType, ColSpec, Schema

    try:
        validate_schema(pd.DataFrame(["text"]), text)
    except MlflowException:
        return Schema([ColSpec(AnyType())])
    return text


@contextmanager
def loaded(like: Predictor, folder: Path) -> Iterator[Program]:
    import mlflow

    model = mlflow.pyfunc.load_model(str(folder))
    inner = model.unwrap_python_model()
    try:
        yield _Loaded(replace(like, model=inner.model, tokenizer=inner.tokenizer), model)
    finally:
        inner.model = None  # MLflow keeps it in a global


@contextmanager
def served(like: Predictor, folder: Path) -> Iterator[Program]:
    words = [sys.executable, "-m", "mlflow", "models", "serve", "--model-uri", folder]
    words += ["--env-manager", "local", "--host", "127.0.0.1", "--timeout", "3600", "--port"]
    variables = {
        # It starts its web server by name, and compiles the model's code where that lies.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "PYTHONDONTWRITEBYTECODE": "1",
        "MLFLOW_TRACKING_URI": folder.with_name("tracking").as_uri(),
    }
    with started(_Chatting.name, lambda port: ([*words, port], variables), "/ping") as server:
        yield _Chatting(like, server)


class _Loaded(Program):
    name = "mlflow.pyfunc"

    def __init__(self, like: Predictor, model: Any) -> None:
        super().__init__(like)
        self._model = model

    def answers(self, questions: list[Question], most: int) -> list[str]:
        prompts: Any = [each.prompt for each in questions]
        if self.like.seeing:
            prompts = pd.DataFrame(list(map(_as_a_row, questions)), dtype=object)
        return list(self._model.predict(prompts, params={"max_new_tokens": most}))

    def reads_as(self, question: Question, trained: Encoded) -> bool:
        inner, row = self._model.unwrap_python_model(), _as_a_row(question)
        ids = inner.encoded([inner.text_of(row["prompt"], row["image"])], [row["image"]])
        return Encoded.of(ids["input_ids"][0].tolist(), question.pictures) == trained


def _as_a_row(question: Question) -> dict[str, Any]:
    if isinstance(question.prompt, str):
        return {"image": None, "prompt": question.prompt}
    return {"image": question.pictures[0].content, "prompt": question.prompt[0]["content"][1:]}


class _Chatting(Served):
    name = "mlflow models serve"

    def __init__(self, like: Predictor, server: Server) -> None:
        super().__init__(like)
        self._server = server

    def answer(self, question: Question, most: int) -> str:
        return str(self._chat(question, most)["choices"][0]["message"]["content"])

    def reads_as(self, question: Question, trained: Encoded) -> bool:
        """It tells only their number."""
        is_as_long = self._chat(question, 1)["usage"]["prompt_tokens"] == len(trained.ids)
        return is_as_long and super().reads_as(question, trained)

    def _chat(self, question: Question, most: int) -> Any:
        order = {"messages": list(map(as_openai_has_it, turns_of(question))), "max_tokens": most}
        return self._server.ask(
            "/invocations", order | ({"tools": question.tools} if question.tools else {})
        )
