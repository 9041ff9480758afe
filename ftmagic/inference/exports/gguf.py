"""A merged model as a GGUF file, by llama.cpp's converter or by Ollama's."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ftmagic.data.questions import Question
from ftmagic.inference.exports import ollama
from ftmagic.inference.exports.servers import Server, run_to_its_end, started
from ftmagic.inference.exports.trying import Program, Served, as_openai_has_it, turns_of
from ftmagic.inference.predictor import Predictor
from ftmagic.models.portable import edited
from ftmagic.records.errors import FtmagicError
from ftmagic.records.examples import Encoded
from ftmagic.records.wording import code

_CONVERTER, _QUANTIZER, _SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
_BY_THE_CONVERTER = ("f16", "bf16", "q8_0")
_BY_OLLAMA = ("f16", "q8_0", "q4_k_m", "q4_k_s")
_QUANTIZATIONS = (*_BY_THE_CONVERTER, "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0")
_NAME = "ftmagic-export"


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


def files_to_convert(merged: Path, like: Predictor) -> list[Path]:
    """Ollama looks for the template in the tokenizer's config alone."""
    if isinstance(template := like.tokenizer.chat_template, str):
        with edited(merged / "tokenizer_config.json") as config:
            config["chat_template"] = template
    return [path for path in merged.iterdir() if path.suffix in (".json", ".safetensors", ".model")]


def write_gguf(merged: Path, like: Predictor, quantization: str, path: Path) -> None:
    files = files_to_convert(merged, like)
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
def serving(path: Path, like: Predictor, beside: Path) -> Iterator[Program | None]:
    if shutil.which(_SERVER):
        context = min(like.data.longest + 2 * like.usual_new_tokens + 512, like.context or 2**17)
        words = [_SERVER, "--model", path, "--jinja", "--ctx-size", context, "--parallel", 1]
        address = ["--host", "127.0.0.1", "--port"]
        with started(_SERVER, lambda port: ([*words, *address, port], {}), "/health") as server:
            yield _InLlamaServer(like, server)
    elif shutil.which("ollama"):
        with ollama.own_ollama(beside) as (server, _):
            ollama.create(server, _NAME, [path], "f16", ollama.settings_of(like))
            yield ollama.InOllama(like, server, _NAME)
    else:
        yield None


class _InLlamaServer(Served):
    """In the two steps of its chat endpoint, so that a tool call stays the text that it was."""

    name = _SERVER

    def __init__(self, like: Predictor, server: Server) -> None:
        super().__init__(like)
        self._server = server

    def answer(self, question: Question, most: int) -> str:
        order = {"prompt": self._text(question), "n_predict": most, "temperature": 0}
        return str(self._server.ask("/completion", order)["content"])

    def reads_as(self, question: Question, trained: Encoded) -> bool:
        order = {"content": self._text(question), "add_special": True}
        return Encoded.of(self._server.ask("/tokenize", order)["tokens"]) == trained

    def _text(self, question: Question) -> str:
        if not self.like.data.conversations:
            return question.shown
        order = {
            "messages": list(map(as_openai_has_it, turns_of(question))),
            "tools": question.tools or [],
        }
        return str(self._server.ask("/apply-template", order)["prompt"])
