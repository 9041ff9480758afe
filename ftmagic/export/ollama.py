"""A model in Ollama, made through its HTTP API, where no text of the user's needs quoting."""

import copy
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ftmagic.export.servers import Refused, Server, started
from ftmagic.export.templates import for_ollama, with_its_defaults
from ftmagic.export.trial import Served
from ftmagic.inference.tuned_model import TunedModel
from ftmagic.messages import FtmagicError
from ftmagic.records.files import digest_of
from ftmagic.serving.chat import ChatFormat, Encoded
from ftmagic.serving.predictor import Example

_NAME = re.compile(r"(\w[\w.-]{0,79}/){0,2}\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)
_USUAL_CONTEXT = 4096
_NO_TENSORS = (2).to_bytes(8, "little") + b"{}"
_USE_LLAMA_CPP = (
    "llama.cpp's converter knows more models and quantizations. Put its `convert_hf_to_gguf.py` "
    "and `llama-quantize` on the `PATH`."
)


def running_ollama(name: str, overwrite: bool = False) -> Server:
    """The user's server, in which `name` is free unless it is to be overwritten."""
    if not _NAME.fullmatch(name):
        cure = "Use letters, digits, `_`, `-` and `.`, and perhaps a `:tag`."
        raise FtmagicError(f"`{name}` cannot name a model in Ollama.", cure)
    host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/") or "127.0.0.1"
    if "://" not in host:
        host = ("127.0.0.1" if host.startswith(":") else "") + host
        host = f"http://{host}" + (
            ":11434" if ":" not in urlsplit(f"//{host}").netloc.rpartition("]")[2] else ""
        )
    server = Server("Ollama", host)
    try:
        server.ask("/api/show", {"model": name})
    except Refused as refusal:
        if refusal.status == 404:
            return server
        cure = "Start it with `ollama serve`, or set `OLLAMA_HOST` to where it runs."
        raise FtmagicError(refusal.findings[0].message, cure) from None
    if overwrite:
        return server
    message = f"Ollama has a model `{name}`, and an export overwrites nothing unasked."
    raise FtmagicError(message, "Give another name or tag, or pass `overwrite=True`.")


@contextmanager
def trial_name(server: Server) -> Iterator[str]:
    """A name for a model that is only being tried, and is then removed."""
    name = f"ftmagic-trial-{uuid.uuid4().hex[:12]}"
    try:
        yield name
    finally:
        with suppress(Refused):  # it was never made
            server.ask("/api/delete", {"model": name}, "DELETE")


def copy_model(server: Server, source: str, name: str) -> str:
    server.ask("/api/copy", {"source": source, "destination": name})
    return name


@contextmanager
def own_ollama(beside: Path) -> Iterator[tuple[Server, Path]]:
    """An Ollama server that leaves the user's models alone, and the folder of its files."""
    with tempfile.TemporaryDirectory(dir=beside) as home:
        own = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_NO_CLOUD": "1"}
        with started(
            "Ollama",
            lambda port: (["ollama", "serve"], own | {"OLLAMA_HOST": f"127.0.0.1:{port}"}),
            "/api/version",
        ) as server:
            yield server, Path(home, "blobs")


def refuse_unknown_architecture(server: Server, architecture: str) -> None:
    """Ollama's converter is asked with a config alone. It judges that before it misses the rest."""
    with tempfile.TemporaryDirectory() as local:
        config, weights = Path(local, "config.json"), Path(local, "model.safetensors")
        config.write_text(json.dumps({"architectures": [architecture]}), encoding="utf-8")
        weights.write_bytes(_NO_TENSORS)
        try:
            create(server, "ftmagic-probe", [config, weights], "f16", {})
        except FtmagicError as error:
            if "unsupported architecture" in str(error):
                message = f"The converter of this Ollama does not know `{architecture}`."
                raise FtmagicError(message, _USE_LLAMA_CPP) from None


def refuse_unfit_template(tuned: TunedModel) -> None:
    if tuned.data.conversations:
        chat = ChatFormat(copy.copy(tuned.tokenizer), tuned.data.template, tuned.data.system)
        chat.tokenizer.chat_template = with_its_defaults(chat, tuned.data.tools)
        for_ollama(chat)


def settings_of(tuned: TunedModel) -> dict[str, object]:
    """Ollama would otherwise sample, and penalize a token for standing in the prompt."""
    data, tokenizer = tuned.data, tuned.tokenizer
    stops = [tokenizer.decode([token]) for token in data.template.stop_ids]
    parameters = {"temperature": 0, "repeat_penalty": 1, "stop": stops}
    if (
        longest := min(data.longest, data.max_length) + tuned.format.max_new_tokens
    ) > _USUAL_CONTEXT:
        parameters["num_ctx"] = longest
    if not data.conversations:
        return {"template": "{{ .Prompt }}", "parameters": parameters}
    template = for_ollama(ChatFormat(tokenizer, data.template, tuned.data.system))
    return {"template": template, "system": tuned.data.system or "", "parameters": parameters}


def create(
    server: Server, name: str, files: Iterable[Path], quantization: str, settings: dict[str, object]
) -> None:
    """Create a model from a GGUF file, or from a model's files, which Ollama converts and may
    quantize."""
    digests = {path: f"sha256:{digest_of(path)}" for path in files}
    for path, digest in digests.items():
        try:
            server.ask(f"/api/blobs/{digest}", path)
        except Refused as refusal:
            if refusal.status:  # without one, it had the file and hung up, or the next call tells
                raise
    order = {"model": name, "files": {path.name: each for path, each in digests.items()}}
    quantize = {} if quantization == "f16" else {"quantize": quantization.upper()}
    try:
        server.ask("/api/create", order | quantize | settings | {"stream": False})
    except Refused as refusal:
        raise FtmagicError(refusal.findings[0].message, _USE_LLAMA_CPP) from None


class InOllama(Served):
    name = "Ollama"

    def __init__(self, tuned: TunedModel, server: Server, model: str) -> None:
        super().__init__(tuned)
        self._server, self._model = server, model

    def answer(self, example: Example, most: int) -> str:
        return str(self._chat(example, options={"num_predict": most})["message"]["content"])

    def reads_as(self, example: Example, trained: Encoded) -> bool:
        """Ollama tells no tokens, but their text and their number."""
        tokenizer, short = self.tuned.tokenizer, {"num_predict": 1}
        told = self._chat(example, options=short, _debug_render_only=True).get("_debug_info")
        if told:  # which older versions do not
            ids = tokenizer(told["rendered_template"], add_special_tokens=False)["input_ids"]
            if list(trained.ids) not in (ids, [tokenizer.bos_token_id, *ids]):
                return False
        return bool(self._chat(example, options=short)["prompt_eval_count"] == len(trained.ids))

    def _chat(self, example: Example, **more: object) -> Any:
        turns = [{"role": each["role"], "content": each["content"]} for each in example.turns]
        order = {"model": self._model, "messages": turns, "stream": False}
        return self._server.ask("/api/chat", order | more)
