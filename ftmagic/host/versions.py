"""The versions of the training libraries that ftmagic supports, as `pyproject.toml` has them."""

# From the first, up to but not including the second.
SUPPORTED = {
    "accelerate": ("1.13", "1.17"),
    "bitsandbytes": ("0.50", "0.52"),
    "datasets": ("4.8", None),
    "peft": ("0.22", "0.23"),
    "torch": ("2.6", None),
    "transformers": ("4.57.6", "5.28"),
    "trl": ("1.21", "1.22"),
}


def requirement(name: str) -> str:
    first, end = SUPPORTED[name]
    return f"{name}>={first},<{end}" if end else f"{name}>={first}"


def install_line(*names: str) -> str:
    """For the newest supported version of each."""
    return "%pip install --upgrade " + " ".join(f'"{requirement(name)}"' for name in names)
