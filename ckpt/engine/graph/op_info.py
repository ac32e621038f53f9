"""What an operator reads, writes and draws, worked out once from its schema and tags.

The tables list only what a schema does not say.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch

from ckpt.compat import torch_ops
from ckpt.integrations import attention

Place = int | str  # an argument's position, or its name if it is keyword-only


class Kind(enum.Enum):
    VIEW = "makes no value: a view, or a number read from a tensor"
    RESHAPE_IN_PLACE = "changes no data, but advances the version counter"
    CHEAP = "bound by memory traffic"
    MATMUL = "a matrix product; compute-intensive if an operand is a weight"
    ATTENTION = "fused attention"
    INTENSIVE = "any other operator that selective does not redo"
    COLLECTIVE = "needs other ranks, so selective never redoes it"
    FOREIGN = "not torch's own, so it is tried out before it is recomputed"


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_UNDECLARED_VIEWS = _aten("_unsafe_view unsafe_split unsafe_split_with_sizes")
_PASS_ON_RESULT = ("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
_POINT_TO_POINT = ("send", "recv")
_RESIZES = _aten("resize_ resize_as_ _resize_output_")
_ERRATIC = _aten("linalg_lstsq")  # its default driver pivots by an uninitialised array
# Under any dispatch mode, the calls that lead to these take another routine, or save other tensors.
_DIFFER_UNDER_MODES = _aten("_linalg_svd _linalg_eigh linalg_eig _ctc_loss _cudnn_ctc_loss miopen_ctc_loss")
MATMULS = _aten("mm bmm addmm addmm_ baddbmm baddbmm_ addbmm mv addmv _addmm_activation")
_INTENSIVE_WORDS: tuple[str, ...] = (
    "conv",
    "_mm",
    "matmul",
    "linear_",
    "rnn",
    "lstm",
    "linalg_",
    "_fft_",
    "_trilinear",
    "cdist",
)
_INTENSIVE_WORDS += ("_multi_head_attention", "_encoder_layer_fwd")
COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor", "symm_mem")
_ALLOCATES = _aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_READS_SHAPE_ONLY = _aten(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
    "new_empty new_empty_strided new_zeros new_ones new_full"
)
# These store into their target without reading it, so the target may be fresh from `empty`.
_FILLS = _aten("copy_ fill_ zero_")
_FILLS_PART = _aten("index_put_ index_copy_ scatter_ masked_fill_ masked_scatter_")
# A tie, or one last bit, decides these. Their indices are kept, so routing cannot come out differently.
DECIDES = _aten("topk sort argmax argmin kthvalue multinomial nonzero _unique2 unique_dim unique_consecutive bincount")
# Batch norm updates its running statistics without declaring it.
_BATCH_NORMS = _aten(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats "
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts"
)
# On an accelerator these add or store in no fixed order. The first few do so on several CPU threads too.
_UNORDERED_ON_CPU = _aten(
    "index_put index_put_ _index_put_impl_ index_copy index_copy_ put put_ max_unpool2d max_unpool3d"
)
_UNORDERED = _UNORDERED_ON_CPU | _aten(
    "index_add index_add_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ scatter scatter_ "
    "index_reduce index_reduce_ cumsum histc bincount"
)
# Not torch's own, but their schemas tell the truth.
_TE_SOFTMAXES = frozenset(
    f"te_softmax::scaled{mask}_softmax_fwd"
    for mask in ("", "_masked", "_upper_triang_masked", "_aligned_causal_masked")
)
_SOFTMAXES = _aten("_softmax _safe_softmax _masked_softmax") | _TE_SOFTMAXES


class OpInfo:
    """Everything the engine needs to know of one operator, so that a call costs one dictionary lookup."""

    def __init__(self, op: torch_ops.Operator) -> None:
        schema = torch_ops.schema_of(op)
        self.op = op
        self.call: Callable[..., Any] = torch_ops.direct_call(op)
        self.name: str = schema.name if schema else f"higher_order::{op.name()}"
        self.higher_order, self.is_aten = schema is None, self.name.startswith("aten::")
        self.label = str(op)  # with the overload
        arguments = schema.arguments if schema else []
        tags = op.tags if schema else ()
        places: dict[str, Place] = {a.name: a.name if a.kwarg_only else i for i, a in enumerate(arguments)}

        self.tensors = tuple(places[a.name] for a in arguments if "Tensor" in str(a.type))
        self.writes = tuple(places[a.name] for a in arguments if a.alias_info and a.alias_info.is_write)
        self.training: Place | None = None  # if set, `writes` holds only when this argument is true
        if self.name in _BATCH_NORMS:
            self.writes += (places["running_mean"], places["running_var"])
            self.training = places.get("training")
        self.makes_tensors = bool(schema) and any("Tensor" in str(r.type) and not r.alias_info for r in schema.returns)

        self.returns_one = bool(schema) and [str(result.type) for result in schema.returns] == ["Tensor"]

        self.attention = attention.fused_operator(self.name)
        if self.attention and "q" in places:  # some builds of flash-attn declare a write to the queries, and make none
            self.writes = tuple(place for place in self.writes if place != places["q"])
        # In values' names, fused attention is one operator, as its kernel may change with the batch.
        self.stored_label = "attention" if self.attention else self.label
        self.kind = self._kind(schema, tags)
        collective = self.kind is Kind.COLLECTIVE and not any(word in self.name for word in _POINT_TO_POINT)
        self.group = places.get("group_name", places.get("process_group")) if collective else None
        # It leaves its arguments alone, and its result must be waited for.
        self.functional = collective and "group_name" in places and not self.writes and "symm_mem" not in self.name
        self.generator = next((places[a.name] for a in arguments if "Generator" in str(a.type)), None)
        # flash-attn 2 draws its dropout without carrying the tag.
        self.random = torch.Tag.nondeterministic_seeded in tags or self.kind is Kind.ATTENTION
        self.dropout = places.get("dropout_p") if self.attention else None
        # cuDNN draws between a recurrent net's layers from a state of its own, which cannot be rewound.
        self.own_dropout = places["dropout"] if self.name in _aten("_cudnn_rnn miopen_rnn") else None
        self.reads_values = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
        self.allocates = self.name in _ALLOCATES
        self.reads_shape_only = self.name in _READS_SHAPE_ONLY and not self.writes
        self.fills = self.name in _FILLS or self.generator is not None or any(isinstance(p, str) for p in self.writes)
        self.fills_part = self.name in _FILLS_PART
        self.never_replayed = self.name in _RESIZES | _ERRATIC
        self.decides = self.name in DECIDES
        self.unordered, self.unordered_on_cpu = self.name in _UNORDERED, self.name in _UNORDERED_ON_CPU
        self.convolves = "convolution" in self.name  # cuDNN's choice of algorithm is remembered for each thread
        self.differs_under_modes = self.name in _DIFFER_UNDER_MODES
        self.softmax = self.name in _SOFTMAXES
        self.wraps_array = self.name == "aten::lift_fresh"  # `from_numpy` and `tensor` end in it
        self.sums = self.name == "aten::add"
        self.masks = self.name == "aten::native_dropout"  # its second result depends on its input's shape alone
        self.copies = self.name in ("aten::_to_copy", "aten::copy_")
        self.takes_device = places.get("device") == "device"

    def _kind(self, schema: Any, tags: Any) -> Kind:
        namespace = self.name.partition("::")[0]
        if self.attention:
            return Kind.ATTENTION
        if schema is None:
            return Kind.FOREIGN
        if namespace in COLLECTIVES:
            return Kind.VIEW if self.name in _PASS_ON_RESULT else Kind.COLLECTIVE
        if namespace not in ("aten", "prim", "prims", "profiler") and self.name not in _TE_SOFTMAXES:
            return Kind.FOREIGN
        if torch.Tag.inplace_view in tags and self.name not in _RESIZES:
            return Kind.RESHAPE_IN_PLACE
        if self.name in _UNDECLARED_VIEWS or self.name == "aten::record_stream":
            return Kind.VIEW
        if not self.writes and not self.makes_tensors:
            return Kind.VIEW
        if self.name in MATMULS:
            return Kind.MATMUL
        if any(word in self.name for word in _INTENSIVE_WORDS) and self.name != "aten::linalg_vector_norm":
            return Kind.INTENSIVE
        return Kind.CHEAP


class _Table(dict[Any, OpInfo]):
    def __missing__(self, op: torch_ops.Operator) -> OpInfo:
        return self.setdefault(op, OpInfo(op))


OP_INFO = _Table()


def argument(place: Place, args: Any, kwargs: dict[str, Any]) -> Any:
    """None where the caller left the default."""
    if isinstance(place, str):
        return kwargs.get(place)
    return args[place] if place < len(args) else None


def written_by(op: torch_ops.Operator, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that this call changes in place."""
    return [argument(place, args, kwargs) for place in OP_INFO[op].writes]


def has_no_fixed_order(info: OpInfo, on_cpu: bool) -> bool:
    """Whether two runs of the operator on the same arguments may differ, under torch's settings as they are now."""
    if on_cpu:
        return info.unordered_on_cpu and torch.get_num_threads() > 1 and not must_repeat()
    if info.convolves:
        return torch.backends.cudnn.benchmark or not (torch.backends.cudnn.deterministic or must_repeat())
    return (info.kind is Kind.FOREIGN or info.unordered) and not must_repeat()


def custom_kernels_may_differ(on_cpu: bool) -> bool:
    """On a GPU any of them may add with atomics, even one that gave the same bytes when it was tried out."""
    return not (on_cpu or must_repeat())


def must_repeat() -> bool:
    """The user has asked torch for results that are the same on every run."""
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def draws(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> bool:
    return info.random and (info.dropout is None or bool(argument(info.dropout, args, kwargs)))


def written_places(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> tuple[Place, ...]:
    if info.attention:  # flash-attn 3 declares writes to arguments that training leaves out
        return tuple(place for place in info.writes if argument(place, args, kwargs) is not None)
    return info.writes if info.training is None or argument(info.training, args, kwargs) else ()
