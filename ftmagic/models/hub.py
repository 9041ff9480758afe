"""A model's files on local disk, its tokenizer, and why either cannot be had."""

import json
import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import huggingface_hub as hub
from huggingface_hub import errors
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ftmagic.host import internals
from ftmagic.host.diagnosis.explain import error_text, explain_access
from ftmagic.host.scratch import remove_stranded
from ftmagic.host.secrets import is_another_hub, scrubbed
from ftmagic.host.versions import install_line
from ftmagic.messages import FtmagicError
from ftmagic.records.checkpoints import model_folder
from ftmagic.records.model import USUAL_LAYOUT, Layout
from ftmagic.serving.reading import Reading

_POOLING = "1_Pooling/config.json"
# These say only in their card that each text is to start so.
_PROMPTS = {r"intfloat/(multilingual-)?e5-(small|base|large)(-v2)?": "query: "}
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.jinja", "*.py"]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_POLL_SECONDS = 0.3


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str | None = None
    """None for a local folder."""
    endpoint: str | None = None
    is_trusted: bool = False
    """Whether the Python code that comes with the model may run."""
    layout: Layout = USUAL_LAYOUT

    @property
    def repository(self) -> Path:
        """A Hub model's folder in the cache."""
        return self.folder.parent.parent


def fetch_description(
    name: str, revision: str | None, endpoint: str | None, is_trusted: bool
) -> ModelFiles:
    if name.lower().endswith(".gguf"):
        raise _is_gguf(name)
    files = fetch_small_files(name, revision, endpoint, is_trusted)
    if not (files.folder / "config.json").exists():
        raise _unusable(
            files,
            f"`{name}` has no `config.json`, so it is not a whole transformers model.",
            "Name the original model. To go on from a run's adapter, write `model: $run`.",
        )
    return files


class _Unseen(hub.utils.tqdm):
    """A few small files need no progress bar in the user's cell."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def fetch_small_files(
    name: str, revision: str | None, endpoint: str | None, is_trusted: bool
) -> ModelFiles:
    if folder := model_folder(name):
        return ModelFiles(name, Path(folder), is_trusted=is_trusted)
    fetch = partial(
        hub.snapshot_download,
        name,
        revision=revision,
        endpoint=endpoint,
        token=_token_for(endpoint),
        allow_patterns=_SMALL_FILES,
        ignore_patterns=["[!1]*/*", "1[!_]*/*"],  # every folder but that of the pooling
        tqdm_class=_Unseen,
    )
    with _explained(name, revision, endpoint):
        try:
            snapshot = fetch()
        except Exception:
            # Offline, huggingface_hub 1.33 turns to the cache for a branch, but not for a commit.
            if not (cached := _cached_folder(name, revision)) or cached.name != revision:
                raise
            snapshot = fetch(local_files_only=True)
    return ModelFiles(name, Path(snapshot), Path(snapshot).name, endpoint, is_trusted)


def _cached_folder(name: str, revision: str | None) -> Path | None:
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def stored_as(files: ModelFiles) -> str | None:
    """How the checkpoint is already quantized, if it is."""
    try:
        config = json.loads((files.folder / "config.json").read_bytes())
        config = config.get("text_config", {}) | config
        how = config.get("quantization_config") or config.get("quantization")
    except (ValueError, AttributeError, TypeError):
        return None  # transformers will say what is wrong with the file
    if not isinstance(how, dict):
        return None
    if how.get("load_in_4bit"):
        return f"bitsandbytes {how.get('bnb_4bit_quant_type', 'fp4')}"
    if how.get("load_in_8bit"):
        return "bitsandbytes int8"
    return str(how.get("quant_method") or f"{how.get('bits')}-bit MLX")


def fetch_weights(
    files: ModelFiles, progress: Callable[[int, int | None], None] = lambda done, total: None
) -> None:
    """Download what the cache lacks, beside the description."""
    if files.commit is None:
        return
    with _explained(files.name, files.commit, files.endpoint):
        missing = [name for name in weight_names(files) if not (files.folder / name).exists()]
        if not missing:
            return
        total = sum(_size(files, name) for name in missing) or None
        remove_stranded(files.repository)
        before = _bytes_under(files.repository)
        with ThreadPoolExecutor(max_workers=4) as pool:
            downloads = [
                pool.submit(
                    hub.hf_hub_download,
                    files.name,
                    name,
                    revision=files.commit,
                    endpoint=files.endpoint,
                    token=_token_for(files.endpoint),
                )
                for name in missing
            ]
            progress(0, total)
            # The cache is watched because the Hub client's own bars differ by version.
            while wait(downloads, _POLL_SECONDS).not_done:
                progress(_bytes_under(files.repository) - before, total)
        for download in downloads:
            download.result()


def bytes_to_download(files: ModelFiles) -> int:
    missing = [name for name in weight_names(files) if not (files.folder / name).exists()]
    with _explained(files.name, files.commit, files.endpoint):
        return sum(_size(files, name) for name in missing if files.commit)


def describe_again(
    name: str, commit: str | None, endpoint: str | None, is_trusted: bool
) -> ModelFiles:
    """The files that a run was trained on. Where they are cached, the Hub is not asked."""
    if commit and (folder := _cached_folder(name, commit)):
        return ModelFiles(name, folder, commit, endpoint, is_trusted)
    return fetch_description(name, commit, endpoint, is_trusted)


def has_weights(files: ModelFiles) -> bool:
    with suppress(FtmagicError):
        return bool(weight_names(files))
    return False


def weight_names(files: ModelFiles) -> list[str]:
    """The weight files that transformers would read: repositories often hold other formats too."""
    for name in _WEIGHT_FILES:
        if (index := files.folder / f"{name}.index.json").exists():
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if (files.folder / name).exists():
            return [name]
    for name in _WEIGHT_FILES if files.commit else ():
        explained = _explained(files.name, files.commit, files.endpoint)
        with explained, suppress(errors.EntryNotFoundError):
            _size(files, name)
            return [name]
    message = f"`{files.name}` has no weights that transformers reads."
    raise _unusable(files, message, "Choose a model with `model.safetensors`.")


def _unusable(files: ModelFiles, message: str, fix: str) -> FtmagicError:
    names = [path.name for path in files.folder.glob("*")]
    if files.commit:
        with _explained(files.name, files.commit, files.endpoint):
            api = hub.HfApi(files.endpoint, _token_for(files.endpoint))
            names = api.list_repo_files(files.name, revision=files.commit)
    if any(name.lower().endswith(".gguf") for name in names):
        return _is_gguf(files.name)
    return FtmagicError(message, fix, id="model-unusable")


def _is_gguf(name: str) -> FtmagicError:
    return FtmagicError(
        f"`{name}` is in GGUF, a format for running a model and not for training it.",
        "Name the model that it was made from, which its page gives as the base model.",
        id="checkpoint-not-trainable",
    )


def _size(files: ModelFiles, name: str) -> int:
    url = hub.hf_hub_url(files.name, name, revision=files.commit, endpoint=files.endpoint)
    token = _token_for(files.endpoint)
    return int(hub.get_hf_file_metadata(url, token, endpoint=files.endpoint).size or 0)


def _token_for(endpoint: str | None) -> Literal[False] | None:
    """None stands for the user's own token, which a recipe's mirror does not get."""
    return False if is_another_hub(endpoint) else None


def _bytes_under(repository: Path) -> int:
    total = 0
    for path in repository.glob("blobs/*"):
        with suppress(FileNotFoundError):  # a finished download is renamed
            total += path.stat().st_size
    return total


def _refused(name: str, error: Exception) -> FtmagicError | None:
    found = explain_access(error_text(error), hub.get_token() is not None, f"`{name}`")
    evidence = scrubbed(f"{type(error).__name__}: {error.__cause__ or error}")[:300]
    internals.forget_colab_secret()
    if found is None:
        return None
    return FtmagicError(found.message, found.fix, id=found.id, evidence=evidence)


@contextmanager
def _explained(name: str, revision: str | None, endpoint: str | None) -> Iterator[None]:
    address = scrubbed(endpoint or hub.constants.ENDPOINT)
    try:
        yield
    except FtmagicError:
        raise
    except errors.GatedRepoError as error:
        if endpoint and (
            _token_for(endpoint) is False or hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
        ):
            raise FtmagicError(
                f"`{name}` needs a token, and `hub_endpoint` is never sent yours.",
                "If you trust that mirror with it, name it in the variable `HF_ENDPOINT` instead.",
                id="gated-model",
            ) from None
        raise _refused(name, error) or error from None
    except errors.RevisionNotFoundError:
        fix = "Give a branch, tag or commit that it has, or remove `revision`."
        message = f"`{name}` has no revision `{revision}`."
        raise FtmagicError(message, fix, id="model-unavailable") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = f"`{name}` is neither a folder here nor a model on {address}."
        fix = "Check the spelling, `owner/name`. If it is private, set `HF_TOKEN`"
        fix += ", and name the mirror in `HF_ENDPOINT`." if endpoint else "."
        raise FtmagicError(message, fix, id="model-unavailable") from None
    except Exception as error:  # the client's HTTP library, and so its errors, differ by version
        raise _refused(name, error) or FtmagicError(
            f"`{name}` could not be downloaded from {address}, and is not whole in the cache.",
            "Check the name, the connection and the disk's space; or set `hub_endpoint` to a "
            "mirror; or give a folder as `model`.",
            id="model-unavailable",
            evidence=scrubbed(f"{type(error).__name__}: {error.__cause__ or error}")[:600],
        ) from None


@contextmanager
def reading_model(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, KeyError, ImportError, TypeError, AttributeError) as error:
        reason = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            message = f"`{name}` comes with Python code of its own, which would run here."
            fix = "Read that code, and if you trust it, set `trust_remote_code: true`."
        elif "AutoModelForCausalLM" in reason:
            message = f"`{name}` is not a causal language model."
            fix = "Choose one that writes text left to right, such as a Llama, Qwen or Gemma."
        elif "does not recognize this architecture" in str(error):
            message = f"`{name}` has an architecture that this transformers does not know."
            fix = f"It needs a newer transformers: `{install_line('transformers')}`."
            raise FtmagicError(message, fix, id="version-mismatch", evidence=reason[:400]) from None
        else:
            message = f"transformers cannot read the config or the tokenizer of `{name}`."
            fix = "Check that its files are whole."
        raise FtmagicError(message, fix, id="model-unusable", evidence=reason[:400]) from None


def load_tokenizer(files: ModelFiles, vocabulary: float = math.inf) -> PreTrainedTokenizerBase:
    with reading_model(files.name):
        tokenizer = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=files.is_trusted)
    # Without its files, transformers 5 builds an empty tokenizer and says nothing.
    if not getattr(tokenizer, "is_fast", False) or not tokenizer.tokenize("a"):
        raise FtmagicError(
            f"`{files.name}` has no tokenizer that tells where each token stands in the text.",
            "Put the model's `tokenizer.json` beside it: `tokenizer.save_pretrained(folder)`.",
            id="model-unusable",
        )
    # Padding is masked, so any token will do that has an embedding. One added later may have none.
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id >= vocabulary:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def model_stop_ids(files: ModelFiles) -> list[int]:
    if not (files.folder / "generation_config.json").exists():
        return []
    ids = GenerationConfig.from_pretrained(files.folder).eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])


def is_encoder(files: ModelFiles) -> bool:
    config = _json(files, "config.json")
    writes = config.get("is_decoder") or config.get("is_encoder_decoder")
    return str(config.get("model_type")) in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not writes


def own_reading(files: ModelFiles, max_length: int) -> Reading:
    """The pooling and the prompt that a sentence-transformers model states, or else the mean."""
    pooling, stated = _json(files, _POOLING), _json(files, "config_sentence_transformers.json")
    is_cls = pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls"
    prompts = {name.lower(): text for name, text in (stated.get("prompts") or {}).items()}
    known = (text for name, text in _PROMPTS.items() if re.fullmatch(name, files.name))
    default = prompts.get(str(stated.get("default_prompt_name")).lower()) or next(known, "")
    prompt = prompts.get("classification") or default
    mean = "weighted" if _json(files, "config.json").get("model_type") == "mpnet" else "mean"
    return Reading(pooling="cls" if is_cls else mean, prompt=prompt, max_length=max_length)


def _json(files: ModelFiles, name: str) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((files.folder / name).read_bytes()))
    return {}
