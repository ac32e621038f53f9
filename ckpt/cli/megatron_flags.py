"""Megatron's flags for a model's shape, precision and parallelism. It imports no torch, so that --help is quick."""

from __future__ import annotations

import argparse
import math
from typing import Any

from ckpt.cli.shape_flags import positive, positive_or_zero, probability


def _factor(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number, not {text!r}")


def _count_if_known(text: str) -> int:
    """A positive number, or 0 for a value that is not a number, such as `gpu` or `$NNODES`."""
    return positive(text) if text.lstrip("-").isdecimal() else 0


def _words(*choices: str) -> dict[str, Any]:
    return {"type": str.lower, "choices": choices}


def _each(options: dict[str, Any], names: str) -> dict[str, dict[str, Any]]:
    return dict.fromkeys(names.split(), options)


_NUMBER: dict[str, Any] = {"type": positive, "metavar": "N"}
_COUNT: dict[str, Any] = {"type": positive_or_zero, "metavar": "N"}
_TEXT: dict[str, Any] = {"metavar": "TEXT"}
_SWITCH: dict[str, Any] = {"action": "store_true"}
_GROUPS = {
    "Megatron's flags, in place of --model (with --num-layers)": {
        **_each(
            _NUMBER,
            "hidden-size num-attention-heads num-query-groups kv-channels ffn-hidden-size vocab-size padded-vocab-size "
            "make-vocab-size-divisible-by max-position-embeddings",
        ),
        **_each(
            _SWITCH,
            "group-query-attention swiglu quick-geglu squared-relu disable-bias-linear add-qkv-bias qk-layernorm "
            "untie-embeddings-and-output-weights use-rotary-position-embeddings no-position-embedding",
        ),
        **_each({"type": probability, "metavar": "P"}, "hidden-dropout attention-dropout"),
        "normalization": _words("layernorm", "rmsnorm"),
        "position-embedding-type": _words("learned_absolute", "rope", "yarn", "mrope", "relative", "alibi", "none"),
        "multi-latent-attention": _SWITCH,
        **_each(_NUMBER, "q-lora-rank kv-lora-rank qk-head-dim qk-pos-emb-head-dim v-head-dim"),
        "mtp-num-layers": _COUNT,
    },
    "Megatron's experts": {
        **_each(_COUNT, "num-experts moe-shared-expert-intermediate-size"),
        **_each(_NUMBER, "moe-ffn-hidden-size moe-router-topk expert-model-parallel-size expert-tensor-parallel-size"),
        "moe-layer-freq": _TEXT,
        "moe-token-dispatcher-type": _words("allgather", "alltoall", "alltoall_seq", "flex"),
        "moe-router-dtype": _words("fp32", "fp64"),
        "moe-expert-capacity-factor": {"type": _factor, "metavar": "X"},
        **_each(_SWITCH, "moe-grouped-gemm moe-permute-fusion moe-shared-expert-gate moe-pad-expert-input-to-capacity"),
        "moe-shared-expert-overlap": _SWITCH,
    },
    "Megatron's parallelism": {
        **_each(
            _NUMBER,
            "tensor-model-parallel-size context-parallel-size pipeline-model-parallel-size "
            "num-layers-per-virtual-pipeline-stage num-virtual-stages-per-pipeline-rank "
            "num-distributed-optimizer-instances microbatch-group-size-per-virtual-pipeline-stage",
        ),
        **_each(_COUNT, "decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers wgrad-deferral-limit"),
        **_each(_TEXT, "pipeline-model-parallel-layout pp-partition-method"),
        **_each(
            _SWITCH,
            "sequence-parallel use-distributed-optimizer account-for-embedding-in-pipeline-split "
            "account-for-loss-in-pipeline-split tp-comm-overlap defer-embedding-wgrad-compute",
        ),
        "cp-comm-type": {**_words("p2p", "a2a", "allgather", "all_gather", "a2a+p2p"), "nargs": "+"},
        "pipeline-stage": {**_COUNT, "help": "report on this stage, from 0; default: the one that needs most"},
    },
    "Megatron's precision and kernels": {
        "fp8-format": _words("e4m3", "hybrid"),
        "fp8-recipe": _words("delayed", "tensorwise", "blockwise", "mxfp8", "custom"),
        **_each(_words("fp32", "bf16", "fp16", "fp8"), "exp-avg-dtype exp-avg-sq-dtype"),
        "main-grads-dtype": _words("fp32", "bf16"),
        "main-params-dtype": _words("fp32", "fp16"),
        "attention-backend": _words("auto", "flash", "fused", "unfused", "local"),
        "transformer-impl": _words("transformer_engine", "local"),
        "cross-entropy-fusion-impl": _words("native", "te"),
        **_each(
            _SWITCH,
            "fp8-param-gather grad-reduce-in-bf16 use-precision-aware-optimizer use-flash-attn deterministic-mode "
            "cross-entropy-loss-fusion attention-softmax-in-fp32 apply-query-key-layer-scaling no-rope-fusion "
            "no-masked-softmax-fusion no-bias-swiglu-fusion no-gradient-accumulation-fusion",
        ),
    },
}  # fmt: skip
_ALIASES = {"padded-vocab-size": ("--pad-vocab-size-to",), "no-deterministic-mode": ("--disable-deterministic-mode",)}
# These mean nothing to a model named with --model, so they may go with it.
_BESIDE_ANY_MODEL = {
    "data-parallel-size": {**_NUMBER, "help": "the ranks that the distributed optimizer shards over"},
    "tokenizer-type": {"metavar": "NAME", "help": "says whether --vocab-size is needed"},
    **_each(_SWITCH, "accumulate-allreduce-grads-in-fp32 no-create-attention-mask-in-dataloader"),
}
# These bear only on the number of replicas and of micro-batches, so they may be unexpanded variables.
_LAUNCHER = ("global-batch-size", "nproc-per-node", "nnodes")
# These look as if they bore on memory. They change only values, or tensors as small as a router's scores.
_IGNORED = {
    **_each(
        {},
        "moe-z-loss-coeff moe-router-score-function moe-router-num-groups moe-router-group-topk moe-token-drop-policy "
        "moe-router-topk-scaling-factor moe-router-bias-update-rate mtp-loss-scaling-factor fp8-amax-history-len "
        "fp8-amax-compute-algo fp8-margin fp8-interval rope-type rotary-scaling-factor mscale mscale-all-dim "
        "rotary-seq-len-interpolation-factor original-max-position-embeddings window-size window-attn-skip-freq "
        "yarn-original-max-position-embeddings yarn-beta-fast yarn-beta-slow empty-unused-memory-level "
        "tiktoken-pattern moe-router-topk-limited-devices muon-scale-mode muon-extra-scale-factor muon-num-ns-steps "
        "muon-tp-mode tp-comm-overlap-cfg tp-comm-bootstrap-backend ddp-bucket-size ddp-num-buckets",
    ),
    **_each({"nargs": "+"}, "moe-aux-loss-coeff moe-router-load-balancing-type"),
    **_each(
        _SWITCH,
        "moe-router-pre-softmax moe-router-enable-expert-bias moe-router-force-load-balancing moe-router-fusion "
        "moe-per-layer-logging no-bias-gelu-fusion no-bias-dropout-fusion no-persist-layer-norm rotary-interleaved "
        "ddp-average-in-collective use-tp-pp-dp-mapping moe-router-padding-for-fp8 "
        "moe-router-padding-for-quantization no-overlap-p2p-communication overlap-param-gather-with-optimizer-step "
        "no-align-grad-reduce no-align-param-gather reset-attention-mask test-mode te-rng-tracker",
    ),
}
# These are not modelled, and are listed so that they are not refused as misspellings of a flag that is.
_UNMODELLED = {
    **_each({}, "fp4-recipe moe-expert-rank-capacity-factor decoder-num-layers"),
    "fp4-param-gather": _SWITCH,
}

# Of Megatron's optimizers, how many moments a matrix in a layer has, and how many any other weight.
MOMENTS = {"adam": (2, 2), "sgd": (1, 1), "lion": (1, 1), "muon": (1, 2), "dist_muon": (1, 2)}
UNMODELLED_OPTIMIZERS = ("soap", "adaptive_muon")


def define(parser: argparse.ArgumentParser) -> None:
    for title, flags in _GROUPS.items():
        group = parser.add_argument_group(title)
        for name, options in flags.items():
            group.add_argument(f"--{name}", *_ALIASES.get(name, ()), **options)
            if options is _SWITCH:
                opposite = name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"
                names = f"--{opposite}", *_ALIASES.get(opposite, ())
                group.add_argument(*names, dest=_dest(name), action="store_false", help=argparse.SUPPRESS)
    group = parser.add_argument_group("Megatron's data and launcher")
    for name, options in _BESIDE_ANY_MODEL.items():
        group.add_argument(f"--{name}", **options)
    for name in _LAUNCHER:
        group.add_argument(f"--{name}", metavar="N", type=_count_if_known)
    for name, options in (_IGNORED | _UNMODELLED).items():
        group.add_argument(f"--{name}", **options, help=argparse.SUPPRESS)


def may_be_unexpanded(flag: str) -> bool:
    return flag.removeprefix("--") in (*_LAUNCHER, *_IGNORED, "tokenizer-type")


def given(args: argparse.Namespace) -> list[str]:
    found = (flag for flags in (*_GROUPS.values(), _UNMODELLED) for flag in _set_among(args, flags))
    return [flag for flag in found if not flag.endswith("-parallel-size") or getattr(args, _dest(flag[2:])) != 1]


def unmodelled(args: argparse.Namespace) -> list[str]:
    return _set_among(args, _UNMODELLED)


def _set_among(args: argparse.Namespace, flags: dict[str, Any]) -> list[str]:
    return [f"--{name}" for name in flags if getattr(args, _dest(name)) not in (None, False)]


def _dest(name: str) -> str:
    return name.replace("-", "_")
