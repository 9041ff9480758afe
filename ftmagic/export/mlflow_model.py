"""The formats `mlflow` and `mlflow-chat`: the merged weights, with the code of `predict`."""

import hashlib
import os
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import pyarrow as pa
import torch

from ftmagic.export.format import Arguments, ModelFormat, Publish
from ftmagic.export.servers import Server, started
from ftmagic.export.trial import Backend, Served, as_openai_has_it
from ftmagic.export.weights import saved_precision, write_weights
from ftmagic.host.secrets import scrubbed
from ftmagic.host.variables import restored_environment
from ftmagic.host.versions import installed_version
from ftmagic.inference.tuned_model import TunedModel
from ftmagic.messages import FtmagicError, numbered, size
from ftmagic.models.architecture import empty_architecture
from ftmagic.models.description import values_per_token
from ftmagic.models.hub import ModelFiles
from ftmagic.models.libraries import chooses_experts_by_device
from ftmagic.records.files import Delivery
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.watch import Watch
from ftmagic.serving.cells import folded
from ftmagic.serving.chat import Encoded
from ftmagic.serving.gate import Gate
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.prompts import PromptBuilder, column_names
from ftmagic.serving.task import Task

# MLflow adds itself at its own version, and limits these. The host's may lie outside its limits.
_PACKAGE = "predictor_"
_UNPINNED = ("pandas", "pillow", "pyarrow", "pydantic")
_MLFLOW_TYPES = {"string": "string", "int64": "long", "double": "double", "bool": "boolean"}
_UNITY_CATALOG = "databricks-uc"
# Databricks' workload types on AWS, with the GB that each copy of the model gets.
_WORKLOAD_TYPES = {"CPU": 4, "GPU_SMALL": 16, "GPU_MEDIUM": 24}
_PROCESS_BYTES, _WITH_A_BATCH = 2**30, 1.2


class MlflowTable(ModelFormat):
    has_a_name, constrains, published_as = True, True, "logged in MLflow"
    usage = (
        "`mlflow.pyfunc.load_model(PATH).predict(table)` takes the columns that the run was "
        "trained on, and gives those that `run.predict` adds."
    )
    has_columns, has_a_gate, _model_class = True, True, "TableModel"

    def __init__(self, run: Watch, arguments: Arguments) -> None:
        super().__init__(run, arguments)
        if not find_spec("mlflow"):
            raise FtmagicError(
                "MLflow is not installed.", "Install ftmagic with its extra `mlflow`."
            )

    def is_a_name(self, to: str) -> bool:
        return not any(sign in to for sign in "/\\") and not to.startswith((".", "~"))

    def open(self, place: Delivery, stack: ExitStack) -> Publish | None:
        is_logged = self.arguments.name is not None or self.arguments.to is None
        return self._log_and_register if is_logged else None

    def can_be_asked(self, example: Example) -> bool:
        return row_of(self.run.task, example) is not None

    def write(self, tuned: TunedModel, folder: Path) -> AbstractContextManager[Backend]:
        from ftmagic.serving.mlflow_model import Settings

        run, facts, merged = self.run, self.run.facts, folder.with_name("model")
        loading: dict[str, object] = {"trust_remote_code": run.recipe.trust_remote_code}
        as_trained = tuned.tokenizer.chat_template, values_per_token(tuned.model)
        write_weights(tuned, recipe_on_its_base(run), facts, merged)
        files = ModelFiles("the export", merged, is_trusted=run.recipe.trust_remote_code)
        if chooses_experts_by_device(empty_architecture(files).model):
            loading["experts_implementation"] = "grouped_mm"
        has_torchvision = tuned.images and installed_version("torchvision")
        settings = Settings(
            name=run.manifest.name,
            task=run.task,
            format=tuned.format,
            chat_template=as_trained[0],
            values_per_token=as_trained[1],
            auto_class=facts.model.auto_class,
            loading=loading,
            dtype=saved_precision(facts),
            longest_packed=tuned.limits.longest_packed,
            has_images=bool(tuned.images),
            image_size=tuned.data.images.size if tuned.data.images else None,
        )
        (stored := folder.with_name("settings.json")).write_text(
            settings.model_dump_json(), "utf-8"
        )
        save_pyfunc(
            folder,
            f"mlflow_model:{self._model_class}",
            {"model": merged, "settings": stored},
            self.gate,
            ["torch", "transformers", "llguidance"],
            ["jinja2", "psutil", *(["torchvision"] if has_torchvision else [])],
            **self._interface(tuned),
        )
        return self._opened(tuned, folder)

    def places(self, path: Path, total: int, uri: str | None) -> list[tuple[str, str]]:
        promise = [("Promise", proof.promise)] if (proof := self.arguments.proof) else []
        return [*super().places(path, total, uri), ("Endpoint", endpoint_for(total)), *promise]

    def loading(self, uri: str | None) -> str:
        return f"mlflow.pyfunc.load_model({repr(uri) if uri else 'PATH'})"

    def signature(self, params: object = None) -> Any:
        from mlflow.models import ModelSignature
        from mlflow.types import ColSpec, Schema

        task = self.run.task
        added = self.gate.output_for(task).columns(task.prompt_columns)
        outputs = Schema([ColSpec(_mlflow_type(each.type), each.name) for each in added])
        return ModelSignature(_input_schema(task), outputs, params)

    def _interface(self, tuned: TunedModel) -> dict[str, object]:
        from mlflow.types import ParamSchema, ParamSpec

        length = ParamSchema([ParamSpec("max_new_tokens", "long", tuned.format.max_new_tokens)])
        return {"signature": self.signature(length)}

    @contextmanager
    def _opened(self, tuned: TunedModel, folder: Path) -> Iterator[Backend]:
        import mlflow

        with quiet_mlflow():
            loaded = mlflow.pyfunc.load_model(str(folder))
        try:
            yield _Loaded(tuned, self.run.task, loaded)
        finally:
            loaded.unwrap_python_model().model = None  # MLflow keeps it in a global

    def _log_and_register(self, folder: Path) -> str:
        (tracker := self.arguments.tracker()).wait()
        problem = tracker.problem
        if not problem and tracker.record and tracker.record.run_id:
            try:
                return log_and_register(folder, tracker.record.run_id, self.arguments.name)
            except Exception as error:
                problem = scrubbed(str(error))[:400]
        raise FtmagicError(
            f"MLflow did not take it: {problem}",
            "Check the tracking URI. In Unity Catalog a name is `catalog.schema.model`, and needs "
            "the right to create models in that schema.",
            id="mlflow-unreachable",
        )


class MlflowChat(MlflowTable):
    constrains, reads_images, has_a_gate, _model_class = False, False, False, "ChatModel"
    usage = "`mlflow models serve -m PATH` answers OpenAI's chat format at `/invocations`."

    def open(self, place: Delivery, stack: ExitStack) -> Publish | None:
        if not self.run.task.columns.is_chat:
            message = "This run was trained on plain text, so its model does not chat."
            raise FtmagicError(message, "Export `mlflow`, which continues strings.")
        return super().open(place, stack)

    def can_be_asked(self, example: Example) -> bool:
        return True

    def loading(self, uri: str | None) -> str:
        return f"mlflow models serve -m {repr(uri) if uri else 'PATH'}"

    def _interface(self, tuned: TunedModel) -> dict[str, object]:
        from mlflow.models import ModelSignature
        from mlflow.types import llm

        # Not MLflow's `ChatModel`, which takes a request without a temperature for one of 1.
        signature = ModelSignature(llm.CHAT_MODEL_INPUT_SCHEMA, llm.CHAT_MODEL_OUTPUT_SCHEMA)
        # The task that a `ChatModel` has. `llm/v1/chat` is that of MLflow's transformers flavour.
        return {"signature": signature, "metadata": {"task": "agent/v1/chat"}}

    @contextmanager
    def _opened(self, tuned: TunedModel, folder: Path) -> Iterator[Backend]:
        with mlflow_server(folder) as server:
            yield _Chatting(tuned, server)


def _carried_code(parent: Path) -> Path:
    """A copy of `ftmagic.serving`, named by its content, so that two exports' never clash."""
    root = Path(__file__).parents[1]
    paths = [root / "messages.py", *sorted(root.glob("serving/*.py"))]
    sources = {path.relative_to(root): path.read_text("utf-8") for path in paths}
    digest = hashlib.sha256("".join(sources.values()).encode()).hexdigest()
    (package := parent / f"{_PACKAGE}{digest[:12]}").joinpath("serving").mkdir(parents=True)
    (package / "__init__.py").touch()
    for path, source in sources.items():
        (package / path).write_text(
            source.replace("from ftmagic.", f"from {package.name}."), "utf-8"
        )
    return package


def save_pyfunc(
    folder: Path,
    model_class: str,
    artifacts: dict[str, Path],
    gate: Gate,
    pinned: list[str],
    unpinned: list[str],
    **interface: object,
) -> None:
    """`model_class` is `MODULE:NAME` in `serving`. The artifact `model` is moved, not copied."""
    import mlflow

    package, (module, name) = _carried_code(folder.parent), model_class.split(":")
    (script := folder.with_name("model.py")).write_text(
        f"import mlflow\n\nfrom {package.name}.serving.{module} import {name}"
        f"\n\nmlflow.models.set_model({name}())\n"
    )
    artifacts = artifacts | {"gate": folder.with_name("gate.json")}
    artifacts["gate"].write_text(gate.model_dump_json(), "utf-8")
    # Without a build's tag, such as `+cpu`, which no index has.
    versions = [f"{each}=={version(each).partition('+')[0]}" for each in pinned]
    with quiet_mlflow():
        sys.path.insert(0, str(package.parent))  # MLflow runs the script before it copies code
        mlflow.pyfunc.save_model(
            str(folder),
            python_model=str(script),
            code_paths=[str(package)],
            artifacts={key: str(path) for key, path in artifacts.items()},
            pip_requirements=[*versions, *sorted([*_UNPINNED, *unpinned])],
            **interface,
        )
    shutil.rmtree(artifacts["model"])


@contextmanager
def quiet_mlflow() -> Iterator[None]:
    """Use MLflow without MLflow's advice and its progress bar, and with `sys.path` left as it
    was."""
    imported = set(sys.modules)
    with (
        restored_environment(),
        warnings.catch_warnings(record=True),
        mock.patch.multiple(sys, path=list(sys.path), dont_write_bytecode=True),
    ):
        os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
        try:
            yield
        finally:  # the carried code's folder will move, and a later import would look there
            for name in [it for it in {*sys.modules} - imported if it.startswith(_PACKAGE)]:
                del sys.modules[name]


def _mlflow_type(kind: pa.DataType) -> Any:
    from mlflow.types.schema import Array

    is_list = pa.types.is_list(kind)
    return Array(_mlflow_type(kind.value_type)) if is_list else _MLFLOW_TYPES[str(kind)]


def _input_schema(task: Task) -> Any:
    """A column is required where no other can stand in for it."""
    from mlflow.types.schema import AnyType, ColSpec, Schema

    first, *others = task.columns.choices
    main = [first[role] for role in ("image", "prompt", "text") if role in first]
    required = [] if others or "messages" in first else column_names(main)
    images = column_names(each["image"] for each in task.columns.choices if "image" in each)
    texts = [name for name, kind in task.column_types.items() if kind == "string"]
    texts = texts if _takes_strings() else []
    names = dict.fromkeys([*task.prompt_columns, *([] if required else ["prompt", "messages"])])
    return Schema(
        [
            ColSpec(
                "binary" if name in images else "string" if folded(name) in texts else AnyType(),
                name,
                required=name in required,
            )
            for name in names
        ]
    )


def _takes_strings() -> bool:
    """MLflow from before pandas 3 refuses that version's text as a `string` column."""
    from mlflow.exceptions import MlflowException
    from mlflow.models import validate_schema
    from mlflow.types.schema import ColSpec, Schema

    try:
        validate_schema(pd.DataFrame(["text"]), Schema([ColSpec("string")]))
    except MlflowException:
        return False
    return True


def row_of(task: Task, example: Example) -> dict[str, object] | None:
    """The cells of the run's own columns that make this example's prompt."""
    for choice in task.columns.choices:
        builder = task.columns.fitting(column_names(choice.values()))
        builder = builder or PromptBuilder({"messages": "messages"}, task.columns.is_chat)
        if (row := builder.row_of(example)) is not None:
            return row
    return None


def predictions_in(table: pd.DataFrame, model: Any) -> list[Prediction]:
    """What an export has answered. A row that it held back has its best guess as the text."""
    *others, reasons = (table[name] for name in table.columns)
    return [
        Prediction(
            None if pd.isna(value) is True else model.output.text_of(value),
            reason=None if pd.isna(reason) else reason,
        )
        for value, reason in zip(others[-1 if model.gate.abstains else 0], reasons, strict=True)
    ]


class _Loaded(Backend):
    """The model as MLflow loads it, asked with a table."""

    name = "mlflow.pyfunc"

    def __init__(self, tuned: TunedModel, task: Task, loaded: Any) -> None:
        super().__init__(tuned)
        self._task, self._loaded, self._inner = task, loaded, loaded.unwrap_python_model()

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        params = {"max_new_tokens": self.max_new_tokens} if self.max_new_tokens else None
        return predictions_in(self._loaded.predict(self._table(examples), params), self._inner)

    def reads_as(self, example: Example, trained: Encoded) -> bool:
        (own,) = self._inner.examples_in(self._table([example]))
        return bool(self._inner.model.encode(own.prompt, own.tools) == trained)

    def logits(self, examples: list[Example]) -> torch.Tensor:
        own = self._inner.examples_in(self._table(examples))
        return torch.stack(list(map(self._inner.model.next_logits, own)))

    def _table(self, examples: Sequence[Example]) -> pd.DataFrame:
        return pd.DataFrame(list(map(partial(row_of, self._task), examples)), dtype=object)


def mlflow_server(folder: Path) -> AbstractContextManager[Server]:
    words = [sys.executable, "-m", "mlflow", "models", "serve", "--model-uri", folder]
    words += ["--env-manager", "local", "--host", "127.0.0.1", "--timeout", "3600", "--port"]
    variables = {
        # It starts its web server by name, and compiles the model's code where that lies.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "PYTHONDONTWRITEBYTECODE": "1",
        "MLFLOW_TRACKING_URI": folder.with_name("tracking").as_uri(),
    }
    return started(_Chatting.name, lambda port: ([*words, port], variables), "/ping")


class _Chatting(Served):
    name = "mlflow models serve"

    def __init__(self, tuned: TunedModel, server: Server) -> None:
        super().__init__(tuned)
        self._server = server

    def answer(self, example: Example, most: int) -> str:
        return str(self._chat(example, most)["choices"][0]["message"]["content"])

    def reads_as(self, example: Example, trained: Encoded) -> bool:
        """The server tells only the number of tokens."""
        is_as_long = self._chat(example, 1)["usage"]["prompt_tokens"] == len(trained.ids)
        return is_as_long and super().reads_as(example, trained)

    def _chat(self, example: Example, most: int) -> Any:
        order = {"messages": list(map(as_openai_has_it, example.turns)), "max_tokens": most}
        return self._server.ask(
            "/invocations", order | ({"tools": example.tools} if example.tools else {})
        )


def log_and_register(folder: Path, run_id: str, name: str | None) -> str:
    import mlflow

    client = mlflow.MlflowClient()
    taken = {each.path for each in client.list_artifacts(run_id)}
    place = next(each for each in numbered("model") if each not in taken)
    client.log_artifacts(run_id, str(folder), place)
    if name is None:
        return f"runs:/{run_id}/{place}"
    registry = mlflow.MlflowClient(registry_uri=registry_for(name, mlflow.get_registry_uri()))
    try:
        registry.create_registered_model(name)
    except mlflow.MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/{place}"
    return f"models:/{name}/{registry.create_model_version(name, source, run_id).version}"


def registry_for(name: str, current: str) -> str:
    """Before MLflow 3, Databricks' default is the workspace's registry, not Unity Catalog."""
    scheme, separator, profile = current.partition("://")
    if name.count(".") == 2 and scheme == "databricks":
        return _UNITY_CATALOG + separator + profile
    return current


def endpoint_for(weight_bytes: int) -> str:
    needed = round(_WITH_A_BATCH * weight_bytes) + _PROCESS_BYTES
    fitting = (name for name, gb in _WORKLOAD_TYPES.items() if needed <= gb * 10**9)
    least = f"`{name}` or larger" if (name := next(fitting, None)) else "a GPU of that size"
    return f"needs about {size(needed)} of memory; in Databricks Model Serving, take {least}"
