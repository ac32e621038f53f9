"""Trainers' flags that cannot affect a step's memory. Any other flag that ckpt lacks is listed as not modelled.

A name has to match from end to end: --load is ignored, and --load-in-4bit is not.
"""

from __future__ import annotations

import re
from collections.abc import Sequence


def _names(*patterns: str) -> re.Pattern[str]:
    """In a pattern, * is any words before or after, and a space is |."""
    choices = " ".join(patterns).replace("*-", "(.+-)?").replace("-*", "(-.+)?").split()
    return re.compile(f"--({'|'.join(choices)})")


_WITH_VALUE = _names(
    # Schedules and the optimizer's constants.
    "*-(lr|learning-rate|warmup|weight-decay|wd)-* *-(eps|epsilon|betas?[0-9]?|momentum|seed) clip-grad max-grad-norm",
    "*-loss-scale-* hysteresis epochs (train|exit)-tokens",
    "(train|exit|max|num-train)-(iters|samples|steps|epochs|duration.*)",
    "num-epochs max-(train|eval)-samples rampup-batch-size *-init-(method-)?std lora-alpha neftune-noise-alpha",
    "rotary-(base|percent) rope-(theta|scaling-factor) iterations-to-skip skip-train-iteration-range",
    # Data.
    "*-(data|dataset|split|splits|paths)-(path|dir|file|name|impl|cache-path|config-name|args-path) data dataset split",
    "*-(vocab|merges?|train|validation|valid|test|eval)-file *-weighted-split-paths *-workers *-threads",
    "tiktoken-(pattern|.*special-tokens)",
    "mask-prob short-seq-prob template chat-template-* splits (eos|pad)-token length-column-name label-names",
    "val-(size|dataset) task-name model-(author|revision) truncation-mode *-quant-type system split-dataset-ratio",
    # Options of the library's own checkpointing, which a policy replaces.
    "(gradient|activation)-checkpointing-kwargs",
    # Evaluation, logs and checkpoints.
    "*-(interval|timeout)-* (eval|evaluation|save|logging)-(iters|steps|strategy|total-limit) *-log-level",
    "(wandb|tensorboard|mlflow|comet|swanlab|trackio|one-logger)-.+ *-(log|logging)-(dir|file|level|option|path)",
    "report-to run-name app-tag-.+ profile-(step-start|step-end|ranks) save load output pretrained-checkpoint",
    "*-(output|save|load|log|cache|ckpt|checkpoint|snapshot|switch)-(dir|path) resume-from-checkpoint hub-.+",
    "*-ckpt-(format|step|strictness|type) metric-for-best-model straggler-.+ rerun-mode *-eval-batch-size project",
    # Launchers.
    "master-(addr|port) (node|local|machine)-rank rdzv-.+ max-restarts (distributed|ddp)-backend",
)
_SWITCHES = _names(
    "*-(log|logging|tensorboard|wandb|logger|timing|profile|profiler|straggler)-* record-memory-history",
    "no-(load|save)-(optim|rng|lr-state) async-save (dist-)?ckpt-(fully|assume|optim)-.+ no-ckpt-fully-.+",
    "use-dist-ckpt auto-detect-ckpt-format use-persistent-ckpt-worker save-(safetensors|only-model|on-each-node)",
    "(override|use-checkpoint)-(opt-param|lr)-scheduler finetune exit-(signal-handler|on-missing-checkpoint)",
    "overwrite-(output-dir|cache) push-to-hub load-best-model-at-end do-(train|eval|predict) greater-is-better",
    "disable-tqdm remove-unused-columns group-by-length dataloader-(drop-last|pin-memory|persistent-workers) streaming",
    "mock-data no-data-sharding no-mmap-bin-files eod-mask-loss reset-position-ids calculate-per-token-loss",
    "no-create-attention-mask-in-dataloader use-mcore-models use-cpu-initialization no-initialization openai-gelu",
    "init-method-xavier-uniform data-parallel-random-init apply-layernorm-1p use-rope-scaling tf32 standalone",
    "accumulate-allreduce-grads-in-fp32 overlap-(grad-reduce|param-gather) no-async-tensor-.+ manual-gc-*",
    "no-manual-gc-eval *-check-for-(nan|spiky|large)-.+ enable-ft-package abort-on-unmet-fused-kernel-constraints",
    "no-pipeline-parallel *-tokenizer verbose debug ddp-find-unused-parameters disable-gloo-process-groups",
    "ignore-data-skip skip-memory-metrics shuffle-dataset (assistant|completion)-only-loss add-special-tokens",
    "plot-loss with-tracking lazy-preprocess append-concat-token packing use-(auth|reentrant|rslora) do-.+-eval",
    "load-from-cache-file no-query-key-layer-scaling",
    "average-tokens-across-devices include-num-input-tokens-seen (bf|fp)16-full-eval ddp-broadcast-buffers",
)
# Flags in these families are ignored too, unless they name something that takes memory.
_FAMILIES = _names("(tokenizer|dataloader|dataset|eval|save|ckpt|dist-ckpt|non-persistent|profile|ft)-.+")
_TAKES_MEMORY = re.compile(
    r"activation|offload|recompute|grad|layer|memory|[0-9]bit|quant|dtype|pack|len|pad|vocab|size"
)
_LISTS = _names("*-(data-path|paths|dataset|data|rampup-batch-size|ranks|tags|report-to|betas|tokens)")
_LONGEST = 100


def is_ignored(name: str, words: Sequence[object]) -> bool:
    if name.endswith(("-parallel-size", "-accumulation-steps")) and list(words[:1]) == ["1"]:
        return True
    return len(name) < _LONGEST and bool(_SWITCHES.fullmatch(name) or _WITH_VALUE.fullmatch(name) or _in_family(name))


def is_switch(name: str) -> bool:
    """Whether the flag is ignored and is known to take no value."""
    return is_ignored(name, ()) and not takes_value(name)


def takes_value(name: str) -> bool:
    if len(name) >= _LONGEST or name.startswith(("--no-", "--use-", "--override-")):
        return False
    return bool(_WITH_VALUE.fullmatch(name) or (_in_family(name) and not _SWITCHES.fullmatch(name)))


def _in_family(name: str) -> bool:
    return bool(_FAMILIES.fullmatch(name)) and not _TAKES_MEMORY.search(name)


def takes_list(name: str) -> bool:
    return takes_value(name) and bool(_LISTS.fullmatch(name))
