"""Why transformers cannot read a model's config or tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager

from ftmagic.host.versions import install_line
from ftmagic.messages import FtmagicError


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
