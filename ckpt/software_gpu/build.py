"""Compiling c/ against the headers that come with the installed torch, once for each version of either."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ckpt.software_gpu import stubs
from ckpt.software_gpu.errors import Unavailable

_SOURCES = Path(__file__).with_name("c")
_NAME = "libcuda.so.1"
_CUDA = "13"
# torch and cuDNN's front end open these by name, past what is preloaded. Empty libraries lead them back to ours.
_ALIASES = (f"libcudart.so.{_CUDA}", "libcudnn.so.9", "libnvidia-ml.so.1")
PRELOADED = (_NAME, *_ALIASES)
_INSTALL = "Install PyPI's build for Linux, in a new virtual environment: pip install torch"
# Each header that c/ includes, or that one of those does, with the distribution that ships it.
_HEADERS = {
    "cuda_runtime_api.h": "nvidia-cuda-runtime",
    "cublasLt.h": "nvidia-cublas",
    "cudnn.h": f"nvidia-cudnn-cu{_CUDA}",
    "nccl.h": f"nvidia-nccl-cu{_CUDA}",
    "crt/host_config.h": "triton",
}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "ckpt" / "software-gpu"


def require_linux() -> None:
    if sys.platform != "linux":
        raise Unavailable(f"The software GPU needs Linux, and this is {platform.system()}. Use WSL or a container.")


def library_folder() -> Path:
    """Raises `Unavailable` where it cannot be built."""
    require_linux()
    _require_cuda_build()
    includes = list(dict.fromkeys(_folder_with(header, package) for header, package in _HEADERS.items()))
    versions = [platform.machine(), *map(importlib.metadata.version, ["torch", *_HEADERS.values()])]
    sources = [path.read_bytes() for path in sorted([*_SOURCES.iterdir(), Path(__file__), Path(stubs.__file__)])]
    folder = cache_folder() / hashlib.sha256(repr([versions, sources]).encode()).hexdigest()[:16]
    if not (folder / _NAME).exists():
        try:
            _compile(includes, folder)
        except OSError as error:
            raise Unavailable(
                f"The software GPU cannot be built in {folder.parent}: {error.strerror}. Set XDG_CACHE_HOME to a "
                "folder that can be written."
            ) from None
    return folder


def _require_cuda_build() -> None:
    """Importing torch would take seconds."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        raise Unavailable(f"The software GPU needs torch. {_INSTALL}")
    version = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    if (version["cuda"] or "").partition(".")[0] != _CUDA:
        kind = f"is built for CUDA {version['cuda']}" if version["cuda"] else "has no CUDA"
        raise Unavailable(
            f"The software GPU needs a build of torch for CUDA {_CUDA}, and torch {version['__version__']} {kind}. "
            f"{_INSTALL}"
        )


def _folder_with(header: str, package: str) -> Path:
    try:
        files = importlib.metadata.files(package) or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    for file in files:
        if str(file).endswith(f"/include/{header}"):
            return Path(str(file.locate()).removesuffix(header))
    raise Unavailable(f"The software GPU needs {header} from the package {package}, which is missing. {_INSTALL}")


def _compile(includes: list[Path], folder: Path) -> None:
    """In a draft folder, so that processes that start together never see half a library."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    for program in (compiler[0], "nm"):
        if shutil.which(program) is None:
            raise Unavailable(
                f"The software GPU is compiled on first use, and there is no {program} here. Install a C compiler, as "
                "with: apt-get install gcc. CC names another one."
            )

    def link(name: str, *arguments: object) -> None:
        command = [*compiler, "-O1", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, *map(str, arguments)]
        done = subprocess.run(command, cwd=draft, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Unavailable(
                f"{compiler[0]} could not compile the software GPU. Set CC to a working gcc or clang. It said:\n"
                f"{done.stderr[-2000:]}"
            )

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        Path(draft, "stubs.c").write_text(stubs.source(includes))
        # -Bsymbolic: the library's calls to its own functions must not reach NVIDIA's, which have the same names.
        options = "-pthread", "-Wl,-Bsymbolic", *(f"-I{path}" for path in includes)
        link(_NAME, *options, *_SOURCES.glob("*.c"), "stubs.c", "-ldl")
        for alias in _ALIASES:
            # What links against NVIDIA's asks for a version of this name. Nothing links against the one with a hyphen.
            Path(draft, "versions").write_text(f"{alias.replace('-', '_')} {{}};")
            link(alias, "-Wl,--no-as-needed,--version-script=versions", _NAME)
        Path(draft, "libcuda.so").symlink_to(_NAME)  # Triton links against this name
        for name in (*_ALIASES, "libcuda.so", _NAME):
            Path(draft, name).replace(folder / name)
