"""The libraries' versions: those that ftmagic supports, and those replaced since their import."""

import sys
from collections.abc import Iterable
from importlib import metadata

KERNEL_LIBRARIES = ("pyarrow", "pandas", "numpy", "pydantic", "huggingface_hub")
"""What the kernel itself reads rows with. Hosts import some of these as they start."""
RESTART = "Restart the kernel; on Databricks, with `dbutils.library.restartPython()`."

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


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def stale_imports(names: Iterable[str]) -> dict[str, str]:
    """The libraries that changed on disk, each with the version that is loaded."""

    def release(version: str) -> str:
        return version.partition("+")[0]  # a build's tag is not always in its metadata

    # Through `vars`, which no lazy module answers by reading the disk.
    modules = {name: vars(sys.modules[name]) for name in names if sys.modules.get(name)}
    loaded = {name: str(each.get("__version__", "")) for name, each in modules.items()}
    return {
        name: version
        for name, version in loaded.items()
        if version and release(version) != release(installed_version(name) or version)
    }


def restart_advice() -> str | None:
    stale = stale_imports(KERNEL_LIBRARIES)
    pairs = ", ".join(
        f"{name} {was} (now {installed_version(name)})" for name, was in stale.items()
    )
    return f"This kernel still runs {pairs}, mixed with newer files. {RESTART}" if stale else None


def requirement(name: str) -> str:
    first, end = SUPPORTED[name]
    return f"{name}>={first},<{end}" if end else f"{name}>={first}"


def install_line(*names: str) -> str:
    """The line that installs the newest supported version of each library."""
    return "%pip install --upgrade " + " ".join(f'"{requirement(name)}"' for name in names)
