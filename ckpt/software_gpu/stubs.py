"""C source for every function of NVIDIA's libraries that c/ does not define. Each is weak, so c/ wins where it does."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

# NVRTC is left alone: it compiles with no card, and torch caches its output where a real card would find it.
_LIBRARIES = re.compile(r"lib(cudart|cublas|cublasLt|cudnn|cufft|cusolver|cusparse|nccl)\.so\.\d+")
_EXPORTED = re.compile(r" [TW] ((?:_*cuda|cublas|cudnn|cufft|cusolver|cusparse|nccl)[A-Za-z0-9_]+)")
_DRIVER = re.compile(r"\bcu[A-Z]\w+")  # the driver is not installed, so its names come from cuda.h
_LAUNCHES = re.compile(
    r"cuLaunch(Cooperative)?Kernel.*|cublas[SDCZH]?([Gg]em[mv]|[Dd]ot|trsm).*|cublasLtMatmul|cufft(Xt)?Exec.*"
    r"|cudnn(BackendExecute|.*(Forward|Backward)(Training|Inference|Data|Filter|Weights)?(Ex|_v8)?)"
    r"|cusparse(SpMM|SpMV|SDDMM|SpGEMM_compute|Sp(SV|SM)_solve|[SDCZ]bsr(mm|mv))"
)
# If these only claimed success, their caller would go on to use a pointer that nobody has set.
_NOT_BUILT = re.compile(r"cudaIpc(Get|Open)\w+|ncclMemAlloc|ncclCommInitRankScalable")
_MAKES_HANDLE = re.compile(r"(cublas|cublasLt|cudnn|cusolverDn|cusparse)Create(_v2)?|cuModule(Load.*|GetFunction)")
# A function that is asked how much scratch it needs, and the parameters through which it answers.
_ASKED_FOR_SCRATCH = re.compile(r"\b(\w*(?:_bufferSize|[Ss]paceSize|MakePlan)\w*)\s*\(([^()]*)\)\s*;")
_SCRATCH = re.compile(r"\s*(size_t|int)\s*\*\s*\w*(?:[Ww]ork|[Ss]ize|Bytes)\w*\s*")


def source(includes: Iterable[Path]) -> str:
    headers = [header for folder in includes for header in sorted(folder.glob("cu*.h"))]
    driver = next(header for header in headers if header.name == "cuda.h").read_text(errors="replace")
    libraries = [path for folder in includes for path in (folder.parent / "lib").glob("*.so.*")]
    listing = ["nm", "-D", "--defined-only", *(str(path) for path in libraries if _LIBRARIES.fullmatch(path.name))]
    exported = subprocess.run(listing, capture_output=True, text=True, check=True).stdout
    names = {*_EXPORTED.findall(exported), *_DRIVER.findall(driver)}
    scratchless = dict(_scratchless(headers))
    lines = [
        "#include <stddef.h>",
        "int launch(const char *library_call, const void *kernel);",
        "void *new_handle(void);",
        "static long succeed(void) { return 0; }",
    ]
    for name in sorted(names):
        if name in scratchless:
            definition = scratchless[name]
        elif _LAUNCHES.fullmatch(name):
            what = "NULL" if name.startswith("cuLaunch") else f'"{name}"'
            definition = f"(void) {{ return launch({what}, NULL); }}"
        elif _NOT_BUILT.fullmatch(name):
            not_supported = 5 if name.startswith("nccl") else 801  # ncclInvalidUsage, cudaErrorNotSupported
            definition = f"(void) {{ return {not_supported}; }}"
        elif _MAKES_HANDLE.fullmatch(name):
            definition = "(void **handle) { *handle = new_handle(); return 0; }"
        else:
            definition = '(void) __attribute__((alias("succeed")));'
        lines.append(f"__attribute__((weak)) long {name}{definition}")
    return "\n".join(lines) + "\n"


def _scratchless(headers: Iterable[Path]) -> Iterator[tuple[str, str]]:
    """Definitions that answer zero. Left unset, the answer would be whatever lay on the stack."""
    for header in headers:
        text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(errors="replace"), flags=re.DOTALL)
        for name, parameters in _ASKED_FOR_SCRATCH.findall(text):
            declared, answers = [], []
            for index, parameter in enumerate(parameters.split(",")):
                answer = _SCRATCH.fullmatch(parameter)
                is_float = re.fullmatch(r"\s*(float|double)\s+\w+\s*", parameter)  # passed in other registers
                declared.append(f"{answer[1] + ' *' if answer else 'double' if is_float else 'long'} p{index}")
                answers += [f"if (p{index}) *p{index} = 0;"] if answer else []
            yield name, f"({', '.join(declared)}) {{ {' '.join(answers)} return 0; }}"
