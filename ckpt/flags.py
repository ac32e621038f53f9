"""Megatron's recompute flags, and `--recompute POLICY`.

Megatron ignores some combinations without a word. Here a flag that would have no effect is an error.
"""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ckpt.errors import PolicyError, suggest
from ckpt.plans import Plan
from ckpt.policy import Policy, parse_count, split_names

POLICIES = "auto[:BUDGET], none, selective[:NAME,...], full, uniform:K or block:K; and +offload, +tile"
_SWITCH: dict[str, Any] = {"action": "store_true"}
_FLAGS: dict[str, dict[str, Any]] = {
    "recompute": {"metavar": "POLICY", "help": POLICIES},
    "recompute_plan": {"metavar": "FILE", "help": "a plan from ckpt plan, in place of a policy"},
    "recompute_granularity": {"metavar": "{full,selective}", "help": "whole layers, or only what is cheap to redo"},
    "recompute_method": {"metavar": "{uniform,block}", "help": "with full: groups of N layers, or the first N"},
    "recompute_num_layers": {"metavar": "N", "type": int, "help": "the N of --recompute-method"},
    "recompute_modules": {"metavar": "NAME", "nargs": "+", "help": "with selective: recompute only these parts"},
    "recompute_activations": {**_SWITCH, "help": "the same as --recompute selective"},
    "distribute_saved_activations": {**_SWITCH, "help": "split kept layer inputs across the tensor-parallel group"},
    "moe_layer_recompute": {**_SWITCH, "help": "the same as --recompute selective:moe"},
    "checkpoint_activations": {**_SWITCH, "help": argparse.SUPPRESS},
}
_PARALLELISM = ("sequence_parallel", "tensor_model_parallel_size")
_UNSET = ("", "null", "~", "false", "no", "off")
_SET = ("true", "yes", "on", "1")


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the recompute flags to a parser, and return it. Flags that it has already, as Megatron's does, stay."""
    group = parser.add_argument_group("activation recompute")
    for key, options in _FLAGS.items():
        with contextlib.suppress(argparse.ArgumentError):
            group.add_argument(_flag(key), **options)
    return parser


def policy_from_args(args: Mapping[str, Any] | object) -> Policy:
    """Read the recompute flags from an argparse namespace, Megatron's included, or from a mapping."""
    given = _read(args)
    if _switch(given, "checkpoint_activations"):
        raise PolicyError("Megatron has removed --checkpoint-activations. Use --recompute full.")
    policy = _megatron_policy(given)
    if "recompute" in given:
        named = Policy.parse(_policy_text(given["recompute"]))
        if policy is not None and policy != dataclasses.replace(named, distribute=False, offload=False, tile=False):
            raise PolicyError(
                f"--recompute {named} contradicts the other recompute flags, which mean {policy}. Give only one."
            )
        policy = named
    if not _is_none(given.get("recompute_plan")):
        if policy is not None and policy != "none":
            raise PolicyError(f"--recompute-plan contradicts the other recompute flags, which mean {policy}. Give one.")
        policy = Plan.load(str(given["recompute_plan"]))
    policy = policy or Policy()
    if _switch(given, "distribute_saved_activations"):
        policy = dataclasses.replace(policy, distribute=True)
        _check_parallelism(given)
    return policy


Policy.from_args = staticmethod(policy_from_args)


def _megatron_policy(given: dict[str, Any]) -> Policy | None:
    granularity = _word(given, "recompute_granularity", ("full", "selective"))
    method = _word(given, "recompute_method", ("uniform", "block"))
    count = None
    if not _is_none(given.get("recompute_num_layers")):
        count = parse_count(given["recompute_num_layers"], "--recompute-num-layers")
    parts = _names(given.get("recompute_modules"))

    for key in ("recompute_activations", "moe_layer_recompute"):
        if granularity == "full" and _switch(given, key):
            raise PolicyError(
                f"{_flag(key)} means selective recompute and contradicts --recompute-granularity full. Drop one."
            )
    if _switch(given, "recompute_activations"):
        granularity = "selective"
    if _switch(given, "moe_layer_recompute"):
        parts = [*(parts or (["core_attn"] if granularity else [])), "moe"]
        granularity = "selective"

    if parts and granularity != "selective":
        raise PolicyError(
            f"--recompute-modules {' '.join(parts)} has no effect without --recompute-granularity selective. "
            f"Use --recompute selective:{','.join(parts)}, or drop the flag."
        )
    if granularity == "full":
        if method and count is None:
            raise PolicyError(f"--recompute-method {method} needs --recompute-num-layers N. {_by_layers(method, 'N')}")
        if count is not None and not method:
            raise PolicyError(f"--recompute-num-layers {count} needs --recompute-method. {_by_layers(None, count)}")
        return Policy(method, count) if method else Policy("full")
    if method or count is not None:
        ignored = f"--recompute-method {method}" if method else f"--recompute-num-layers {count}"
        raise PolicyError(
            f"{ignored} has no effect without --recompute-granularity full. {_by_layers(method, count or 'N')}"
        )
    return Policy("selective", parts=tuple(parts)) if granularity else None


def _by_layers(method: str | None, count: object) -> str:
    if method:
        return f"--recompute {method}:{count} says it in one flag."
    return f"For groups of {count} use --recompute uniform:{count}; for the first {count}, --recompute block:{count}."


def _check_parallelism(given: dict[str, Any]) -> None:
    if _switch(given, "sequence_parallel"):
        raise PolicyError(
            "--distribute-saved-activations cannot go with --sequence-parallel, which has split the layer inputs "
            "already. Drop the first."
        )
    if str(given.get("tensor_model_parallel_size")).strip() == "1":
        raise PolicyError(
            "--distribute-saved-activations has no effect with --tensor-model-parallel-size 1. Drop the flag."
        )


def _read(args: Mapping[str, Any] | object) -> dict[str, Any]:
    """The settings that are set, under argparse's names."""
    if args is None or isinstance(args, Mapping):  # an empty YAML file or section is null
        items = list(_flatten(args or {}))
    elif hasattr(args, "__dict__"):
        items = [(key, getattr(args, key)) for key in (*_FLAGS, *_PARALLELISM) if hasattr(args, key)]
    else:
        raise PolicyError(
            f"from_args takes parsed flags or a mapping, not {type(args).__name__}. "
            "For text such as 'uniform:2' use ckpt.Policy.parse."
        )
    given: dict[str, Any] = {}
    for key, value in items:
        if value is None or value is False or (isinstance(value, str) and value.strip().lower() in _UNSET):
            continue
        if str(given.setdefault(key, value)).lower() != str(value).lower():
            raise PolicyError(f"{key} is given twice, as {given[key]!r} and as {value!r}. Keep one.")
    # Megatron's TransformerConfig fills in this default whatever the granularity.
    filled_in = dataclasses.is_dataclass(args) and given.get("recompute_granularity") != "selective"
    if filled_in and given.get("recompute_modules") == ["core_attn"]:
        del given["recompute_modules"]
    return given


def _flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for spelled, value in mapping.items():
        key = str(spelled).strip().lower().lstrip("-").replace("-", "_")
        if prefix and key not in _FLAGS:
            key = "recompute" if key == "policy" else prefix + key
        if key == "recompute" and isinstance(value, Mapping):
            yield from _flatten(value, "recompute_")
        elif key in _FLAGS or key in _PARALLELISM:
            yield key, value
        elif (hint := suggest(key, _FLAGS, cutoff=0.88)) or prefix:
            # The rest of a config is not ours, but a near miss would switch recompute off unnoticed.
            raise PolicyError(f"Unknown setting {spelled!r}.{hint or ' The settings are ' + ', '.join(_FLAGS) + '.'}")


def _policy_text(value: Any) -> str | Policy:
    if value is True:
        raise PolicyError("recompute: true does not say what to recompute. Use recompute: auto, selective, or full.")
    return value if isinstance(value, Policy) else str(value)


def _is_none(value: object) -> bool:
    return str(value).strip().lower() == "none"


def _word(given: dict[str, Any], key: str, choices: tuple[str, ...]) -> str | None:
    if _is_none(given.get(key)):
        return None
    word = str(given[key]).strip().lower()
    if word not in choices:
        raise PolicyError(f"{_flag(key)} is {' or '.join(choices)}, not {given[key]!r}.{suggest(word, choices)}")
    return word


def _switch(given: dict[str, Any], key: str) -> bool:
    word = str(given.get(key)).strip().lower()
    if word not in (*_SET, "none", "0"):
        raise PolicyError(f"{_flag(key)} is true or false, not {given[key]!r}.")
    return word in _SET


def _names(value: Any) -> list[str]:
    if _is_none(value):
        return []
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, Iterable) or not all(isinstance(entry, str) for entry in entries):
        raise PolicyError(f"--recompute-modules takes names, such as core_attn mlp, not {value!r}.")
    return [name for entry in entries for name in split_names(entry)]


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
