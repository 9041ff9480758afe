"""A merged model, into a repository on the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi

from ftmagic.host.secrets import scrubbed
from ftmagic.records.errors import FtmagicError
from ftmagic.records.model_files import REPLACED_FILES
from ftmagic.records.wording import code


@dataclass(frozen=True)
class Repository:
    """On the Hub that this process uses. A run's `hub_endpoint` is only for downloads."""

    name: str
    url: str
    commit: str | None
    """Its head when it was judged. A push fails if someone has written there since."""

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
