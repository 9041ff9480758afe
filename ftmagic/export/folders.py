"""The formats that transformers or PEFT loads from a folder: `adapter`, `merged` and `hub`."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from transformers import AutoConfig, AutoTokenizer

from ftmagic.export.format import Arguments, ModelFormat, Publish
from ftmagic.export.trial import Backend
from ftmagic.export.weights import saved_precision, write_weights
from ftmagic.host.secrets import scrubbed
from ftmagic.host.survey import host_memory
from ftmagic.inference.tuned_model import TunedModel, load_tuned
from ftmagic.messages import FtmagicError, code
from ftmagic.models.architecture import kind_of
from ftmagic.models.device import find_device
from ftmagic.models.libraries import from_pretrained
from ftmagic.preflight.planning.precision import can_run
from ftmagic.recipe.derived import lora_of
from ftmagic.records.checkpoints import REPLACED_FILES
from ftmagic.records.facts import Planned
from ftmagic.records.files import Delivery
from ftmagic.records.folder import ADAPTER_WEIGHTS
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.watch import Watch
from ftmagic.serving.vision import ImageInputs, Vision


class Adapter(ModelFormat):
    library, rounds_weights = "peft", False
    usage = (
        "Load the base with `{auto_class}` as it was trained, then "
        "`PeftModel.from_pretrained(base, PATH)`."
    )
    of_the_base = (
        "It was {base}. A base that is stored otherwise is another model, and may answer "
        "differently."
    )

    def __init__(self, run: Watch, arguments: Arguments) -> None:
        super().__init__(run, arguments)
        if not lora_of(run.recipe):
            message = "Full fine-tuning makes no adapter."
            raise FtmagicError(message, "Export `merged`, the model in 16 bits.")

    def needed_bytes(self) -> int:
        return (self.run.adapter() / ADAPTER_WEIGHTS).stat().st_size

    def write(self, tuned: TunedModel, folder: Path) -> AbstractContextManager[Backend]:
        run, recipe = self.run, recipe_on_its_base(self.run)
        write_weights(tuned, recipe, run.facts, folder, run.adapter())
        return nullcontext(Backend(load_tuned(folder, recipe, run.facts, run.manifest.created)))

    def loading(self, uri: str | None) -> str:
        return "PeftModel.from_pretrained(base, PATH)"


class Merged(ModelFormat):
    usage = "`{auto_class}.from_pretrained(PATH)`."
    of_the_base = (
        "The adapter is merged into the base as it was trained on ({base}), and saved in 16 bits."
    )

    def write(self, tuned: TunedModel, folder: Path) -> AbstractContextManager[Backend]:
        recipe, facts = recipe_on_its_base(self.run), self.run.facts
        write_weights(tuned, recipe, facts, folder, is_whole=True)
        trusts = recipe.trust_remote_code
        kind = kind_of(AutoConfig.from_pretrained(folder, trust_remote_code=trusts))
        model = from_pretrained(kind.auto_class, folder, trusts, **_placement(facts, folder))
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)
        loaded = replace(tuned, model=model, tokenizer=tokenizer, reuses_features=False)
        if tuned.images:
            loaded.images = ImageInputs(Vision(folder, "the export", trusts))
        return nullcontext(Backend(loaded))

    def loading(self, uri: str | None) -> str | None:
        place = repr("/".join(uri.split("/")[-2:])) if uri else "PATH"
        return f"{self.run.facts.model.auto_class}.from_pretrained({place})"


def _placement(facts: Planned, folder: Path) -> dict[str, Any]:
    """How the merged model is loaded to be tried."""
    device, parameters, on_the_host = find_device(), facts.model.parameters, host_memory()[1]
    fits = 2.4 * parameters < device.free_bytes
    # Where 16 bits would be emulated and memory allows, widening is faster, and changes no weight.
    if not (fits and can_run(saved_precision(facts), device)) and 4.8 * parameters < on_the_host:
        return {"dtype": torch.float32, "device_map": {"": "cpu"}}
    if fits or 2.4 * parameters <= on_the_host:
        return {"dtype": "auto", "device_map": {"": device.torch_name if fits else "cpu"}}
    room: dict[object, int] = {"cpu": on_the_host // 2}  # some layers are read from their files
    if device.kind == "cuda":
        room[0] = device.free_bytes * 3 // 4
    spare = folder.with_name("spare")
    return {"dtype": "auto", "device_map": "auto", "max_memory": room, "offload_folder": spare}


class Hub(Merged):
    has_a_name, can_be_public, published_as = True, True, "pushed"

    def __init__(self, run: Watch, arguments: Arguments) -> None:
        super().__init__(run, arguments)
        if not re.fullmatch(r"[^/\s]+/[^/\s]+", self.arguments.name or ""):
            raise FtmagicError("A push needs a repository.", 'Write `export("hub", "OWNER/NAME")`.')

    def open(self, place: Delivery, stack: ExitStack) -> Publish:
        given = self.arguments
        name = str(given.name)
        return open_repository(name, private=given.private, overwrite=given.overwrite).push

    def places(self, path: Path, total: int, uri: str | None) -> list[tuple[str, str]]:
        return super().places(path, total, uri) + ([("Hub", uri)] if uri else [])

    def loading(self, uri: str | None) -> str | None:
        return uri and super().loading(uri)


@dataclass(frozen=True)
class Repository:
    """A repository on the Hub that this process uses.

    A run's `hub_endpoint` is only for downloads.
    """

    name: str
    url: str
    commit: str | None
    """The repository's head when it was judged. A push fails if someone has written there since."""

    def push(self, folder: Path) -> str:
        with _explained("The Hub did not take it"):
            HfApi().upload_folder(
                repo_id=self.name,
                folder_path=folder,
                commit_message="Add the tuned model",
                parent_commit=self.commit,
                delete_patterns=list(REPLACED_FILES),
            )
        return self.url


def open_repository(name: str, *, private: bool, overwrite: bool) -> Repository:
    """An empty one is made before the merge, which a refusal would waste."""
    api = HfApi()
    with _explained(f"The Hub did not make `{name}`"):
        made = api.create_repo(name, private=private, exist_ok=True)
        found = api.model_info(made.repo_id)
    if private and not found.private:
        message = f"`{name}` exists and is public, so nothing was pushed."
        raise FtmagicError(message, "Give a new name, or pass `private=False`.")
    files = [each.rfilename for each in found.siblings or () if each.rfilename != ".gitattributes"]
    if files and not overwrite:
        raise FtmagicError(
            f"`{name}` holds {code(files, most=4)}, so nothing was pushed.",
            "Give a new name. To replace its model and its card, pass `overwrite=True`.",
        )
    return Repository(name, str(made), found.sha)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its HTTP library differs by version
        raise FtmagicError(
            f"{what}: {' '.join(scrubbed(str(error)).split())[:400]}",
            "Name it `OWNER/NAME`, and set `HF_TOKEN` to a token that may write there.",
        ) from None
