"""The formats `gguf` and `ollama`, made by llama.cpp's converter or by Ollama's."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import ClassVar

from ftmagic.export import ollama
from ftmagic.export.format import ModelFormat, Publish
from ftmagic.export.servers import Server, run_to_its_end, started
from ftmagic.export.trial import Backend, Served, as_openai_has_it
from ftmagic.export.weights import write_weights
from ftmagic.inference.tuned_model import TunedModel
from ftmagic.messages import FtmagicError, code
from ftmagic.models.saving import edited
from ftmagic.records.files import Delivery
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.serving.chat import Encoded
from ftmagic.serving.predictor import Example

_CONVERTER, _QUANTIZER, _SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
_BY_THE_CONVERTER = ("f16", "bf16", "q8_0")
_BY_OLLAMA = ("f16", "q8_0", "q4_k_m", "q4_k_s")
_QUANTIZATIONS = (*_BY_THE_CONVERTER, "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0")
_NAME = "ftmagic-export"


class Gguf(ModelFormat):
    library, is_quantized, reads_images = "gguf", True, False
    file_ending: ClassVar[str | None] = ".gguf"
    usage = "`llama-server -m FILE --temp 0`."
    tokens_hint = (
        "Ollama's converter knows few tokenizers, so put llama.cpp's `convert_hf_to_gguf.py` on "
        "the `PATH` if it is not there."
    )

    @property
    def _quantization(self) -> str:
        return (self.arguments.quantization or "q8_0").lower()

    def open(self, place: Delivery, stack: ExitStack) -> Publish | None:
        self._file = place.name or f"{self.run.manifest.name}-{self._quantization}.gguf"
        self._refuse_without_a_converter(None)
        return None

    def write(self, tuned: TunedModel, folder: Path) -> AbstractContextManager[Backend | None]:
        merged = self._merged(tuned, folder)
        write_gguf(merged, tuned, self._quantization, path := self.path_in(folder))
        shutil.rmtree(merged)
        return serving(path, tuned, folder.parent)

    def path_in(self, folder: Path) -> Path:
        return folder / self._file

    def loading(self, uri: str | None) -> str | None:
        return "llama-server -m PATH --temp 0"

    def _merged(self, tuned: TunedModel, folder: Path) -> Path:
        merged = folder.with_name("model")
        write_weights(tuned, recipe_on_its_base(self.run), self.run.facts, merged)
        folder.mkdir()
        return merged

    def _refuse_without_a_converter(self, users: Server | None) -> None:
        refuse_without_a_converter(self.run.facts.model.architecture, self._quantization, users)


class Ollama(Gguf):
    """The model is tried under a name of its own, and gets the user's once it has passed."""

    library, has_a_name, file_ending, published_as = "transformers", True, None, "left in Ollama"
    usage = "`settings.json` has what Ollama was given beside the weights."

    def open(self, place: Delivery, stack: ExitStack) -> Publish:
        name = self.arguments.name or self.run.manifest.name
        self._server = server = ollama.running_ollama(name, self.arguments.overwrite)
        self._refuse_without_a_converter(server)
        self._on_trial = stack.enter_context(ollama.trial_name(server))
        return lambda _: ollama.copy_model(server, self._on_trial, name)

    def write(self, tuned: TunedModel, folder: Path) -> AbstractContextManager[Backend]:
        ollama.refuse_unfit_template(tuned)
        merged, quantization = self._merged(tuned, folder), self._quantization
        settings, files = ollama.settings_of(tuned), files_to_convert(merged, tuned)
        if has_llama_cpp(quantization):
            write_gguf(merged, tuned, quantization, path := merged / "model.gguf")
            files, quantization = [path], "f16"
        ollama.create(self._server, self._on_trial, files, quantization, settings)
        (folder / "settings.json").write_text(json.dumps(settings, indent=1), encoding="utf-8")
        return nullcontext(ollama.InOllama(tuned, self._server, self._on_trial))

    def path_in(self, folder: Path) -> Path:
        return folder

    def places(self, path: Path, total: int, uri: str | None) -> list[tuple[str, str]]:
        return []

    def loading(self, uri: str | None) -> str | None:
        return uri and f"ollama run {uri}"


def has_llama_cpp(quantization: str) -> bool:
    can_quantize = quantization in _BY_THE_CONVERTER or shutil.which(_QUANTIZER)
    return bool(shutil.which(_CONVERTER) and can_quantize)


def refuse_without_a_converter(architecture: str, quantization: str, users: Server | None) -> None:
    """`users` is the Ollama that the model goes to. A GGUF file is made in one of our own."""
    has_ollama = users or shutil.which("ollama")
    if quantization not in _QUANTIZATIONS:
        cure = f"Choose {code(_QUANTIZATIONS, 'or')}."
        raise FtmagicError(f"`{quantization}` is no quantization of a GGUF export.", cure)
    if not has_llama_cpp(quantization) and not (has_ollama and quantization in _BY_OLLAMA):
        raise FtmagicError(
            f"No program here can write a GGUF file in {quantization}.",
            f"Put llama.cpp's `{_CONVERTER}` and `{_QUANTIZER}` on the `PATH`. Or install Ollama, "
            f"which writes {code(_BY_OLLAMA)}.",
        )
    if has_llama_cpp(quantization):
        return
    own = ollama.own_ollama(Path(tempfile.gettempdir()))
    with nullcontext((users, None)) if users else own as (server, _):
        ollama.refuse_unknown_architecture(server, architecture)


def files_to_convert(merged: Path, tuned: TunedModel) -> list[Path]:
    """Ollama looks for the template in the tokenizer's config alone."""
    if isinstance(template := tuned.tokenizer.chat_template, str):
        with edited(merged / "tokenizer_config.json") as config:
            config["chat_template"] = template
    return [path for path in merged.iterdir() if path.suffix in (".json", ".safetensors", ".model")]


def write_gguf(merged: Path, tuned: TunedModel, quantization: str, path: Path) -> None:
    files = files_to_convert(merged, tuned)
    if not has_llama_cpp(quantization):
        with ollama.own_ollama(merged.parent) as (server, blobs):
            ollama.create(server, _NAME, files, quantization, {})
            modelfile = server.ask("/api/show", {"model": _NAME})["modelfile"]
            shutil.move(blobs / re.findall(r"(?m)^FROM .*(sha256-\w+)$", modelfile)[0], path)
        return
    is_direct = quantization in _BY_THE_CONVERTER
    first = path if is_direct else merged / "unquantized.gguf"
    options = "--outfile", first, "--outtype", quantization if is_direct else "auto"
    run_to_its_end(_CONVERTER, sys.executable, shutil.which(_CONVERTER), merged, *options)
    if not is_direct:
        run_to_its_end(_QUANTIZER, _QUANTIZER, first, path, quantization)


@contextmanager
def serving(path: Path, tuned: TunedModel, beside: Path) -> Iterator[Backend | None]:
    if shutil.which(_SERVER):
        context = min(
            tuned.data.longest + 2 * tuned.format.max_new_tokens + 512,
            tuned.format.context or 2**17,
        )
        words = [_SERVER, "--model", path, "--jinja", "--ctx-size", context, "--parallel", 1]
        address = ["--host", "127.0.0.1", "--port"]
        with started(_SERVER, lambda port: ([*words, *address, port], {}), "/health") as server:
            yield _InLlamaServer(tuned, server)
    elif shutil.which("ollama"):
        with ollama.own_ollama(beside) as (server, _):
            ollama.create(server, _NAME, [path], "f16", ollama.settings_of(tuned))
            yield ollama.InOllama(tuned, server, _NAME)
    else:
        yield None


class _InLlamaServer(Served):
    """A GGUF in llama-server, asked in the two steps of its chat endpoint, so that a tool call
    stays the text that it was."""

    name = _SERVER

    def __init__(self, tuned: TunedModel, server: Server) -> None:
        super().__init__(tuned)
        self._server = server

    def answer(self, example: Example, most: int) -> str:
        order = {"prompt": self._text(example), "n_predict": most, "temperature": 0}
        return str(self._server.ask("/completion", order)["content"])

    def reads_as(self, example: Example, trained: Encoded) -> bool:
        order = {"content": self._text(example), "add_special": True}
        return Encoded.of(self._server.ask("/tokenize", order)["tokens"]) == trained

    def _text(self, example: Example) -> str:
        if not self.tuned.data.conversations:
            return example.shown
        order = {
            "messages": list(map(as_openai_has_it, example.turns)),
            "tools": example.tools or [],
        }
        return str(self._server.ask("/apply-template", order)["prompt"])
