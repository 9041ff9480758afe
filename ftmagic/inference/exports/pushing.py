"""A merged model, into a repository on the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from ftmagic.host.secrets import scrubbed
from ftmagic.records.errors import FtmagicError

# An earlier push may have cut the weights otherwise, and transformers would read what it left.
_REPLACED = ["*.safetensors", "*.safetensors.index.json", "chat_template.*"]


def open_repository(name: str, endpoint: str | None, *, private: bool) -> str:
    """Returns its address. It is made before the merge, which a refusal would waste."""
    api = HfApi(endpoint)
    with _explained(f"The Hub did not make `{name}`"):
        made = api.create_repo(name, private=private, exist_ok=True)
        is_private = api.model_info(made.repo_id).private
    if private and not is_private:
        message = f"`{name}` exists and is public, so nothing was pushed."
        raise FtmagicError(message, "Give a new name, or pass `private=False`.")
    return str(made)


def push(folder: Path, name: str, endpoint: str | None) -> None:
    with _explained(f"The model is whole in `{folder}`, but the Hub did not take it"):
        HfApi(endpoint).upload_folder(
            repo_id=name,
            folder_path=folder,
            commit_message="Add the tuned model",
            delete_patterns=_REPLACED,
        )


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its HTTP library differs by version
        raise FtmagicError(
            f"{what}: {' '.join(scrubbed(str(error)).split())[:400]}",
            "Name it `OWNER/NAME`, and set `HF_TOKEN` to a token that may write there.",
        ) from None
