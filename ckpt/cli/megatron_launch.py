"""From Megatron's flags to the run that they describe, by Megatron's own rules and defaults. It imports no torch."""

from __future__ import annotations

import argparse
import ast
import re
from typing import Any

from ckpt.cli import megatron_flags
from ckpt.models import limits, pipeline
from ckpt.models.launch import Experts, Fp8, Latent, Launch
from ckpt.simulation.targets import Target

# The tokenizers whose type says how many tokens they have.
_VOCABULARIES = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000, "Llama3Tokenizer": 128256}
_ROUTER_DTYPES = {"fp32": "float32", "fp64": "float64"}
_LONGEST_PATTERN = 4 * limits.LAYERS


def launch_from(args: argparse.Namespace, batch: int, target: Target, notes: list[str]) -> Launch:
    seq = args.seq_length or args.max_position_embeddings
    needed = {
        "num-layers": args.num_layers,
        "hidden-size": args.hidden_size,
        "num-attention-heads": args.num_attention_heads,
    }
    if missing := [f"--{name}" for name, value in {**needed, "seq-length": seq}.items() if value is None]:
        raise ValueError(f"Name a model with --model, or give its shape: {', '.join(missing)} missing.")
    unmodelled: list[str] = args.spec.unmodelled
    unmodelled += megatron_flags.unmodelled(args)
    if args.dtype is None:
        notes.append("With no --bf16 or --fp16 the run is in float32, as in Megatron.")
    if args.num_query_groups and not args.group_query_attention:
        notes.append("--num-query-groups is taken at its word. Megatron ignores it without --group-query-attention.")
    limits.require_within("--mtp-num-layers", args.mtp_num_layers or 0, limits.PREDICTIONS)
    group = args.microbatch_group_size_per_virtual_pipeline_stage
    limits.require_within("--microbatch-group-size-per-virtual-pipeline-stage", group or 0, limits.LAYERS)
    dtype = args.dtype or "float32"
    positions = "rope" if args.use_rotary_position_embeddings else args.position_embedding_type or "learned_absolute"
    learned = positions == "learned_absolute" and not args.no_position_embedding
    tensor_parallel, context_parallel = args.tensor_model_parallel_size or 1, args.context_parallel_size or 1
    activation = next((name for name in ("swiglu", "quick_geglu", "squared_relu") if getattr(args, name)), "gelu")
    ffn = args.ffn_hidden_size or (8 * args.hidden_size // 3 // 64 * 64 if args.swiglu else 4 * args.hidden_size)
    experts = _experts(args, ffn, notes)
    if experts and tensor_parallel > 1 and not args.sequence_parallel:
        notes.append("--sequence-parallel is taken to be on: Megatron needs it for experts under tensor parallelism.")
    attention = _attention(args, dtype, target, notes)
    if attention == "unfused" and positions == "alibi":
        unmodelled.append("ALiBi's bias under unfused attention")
    if attention == "unfused" and context_parallel > 1:
        unmodelled.append("context parallelism under unfused attention")
    if args.fsdp > 1 and (args.expert_model_parallel_size or 1) > 1:
        unmodelled.append("--fsdp with expert parallelism")
    if args.defer_embedding_wgrad_compute and not (args.wgrad_deferral_limit or args.global_batch_size):
        unmodelled.append("--defer-embedding-wgrad-compute with no --wgrad-deferral-limit or --global-batch-size")
    if args.defer_embedding_wgrad_compute and args.mtp_num_layers:
        unmodelled.append("--defer-embedding-wgrad-compute with multi-token prediction")
    return Launch(
        layers=args.num_layers,
        hidden=args.hidden_size,
        heads=args.num_attention_heads,
        seq=seq,
        vocabulary=_vocabulary(args, tensor_parallel, notes),
        depths=_depths(args),
        batch=batch,
        groups=0 if args.multi_latent_attention else args.num_query_groups or int(args.group_query_attention),
        head_size=args.kv_channels or 0,
        ffn=ffn,
        positions=max(args.max_position_embeddings or 0, seq) if learned else 0,
        rotary=positions in ("rope", "yarn", "mrope"),
        activation=activation.replace("_", "-"),
        rms_norm=args.normalization == "rmsnorm",
        qk_norm=args.qk_layernorm,
        bias=not args.disable_bias_linear,
        qkv_bias=args.add_qkv_bias,
        tied=not args.untie_embeddings_and_output_weights,
        experts=experts,
        latent=_latent(args),
        predictions=args.mtp_num_layers or 0,
        hidden_dropout=0.1 if args.hidden_dropout is None else args.hidden_dropout,
        attention_dropout=0.1 if args.attention_dropout is None else args.attention_dropout,
        precision=dtype,
        fp8=_fp8(args, target),
        transformer_engine=args.transformer_impl != "local",
        fused_norms=args.transformer_impl != "local" and target.capability is not None,
        attention=attention,
        float32_softmax=_has_float32_softmax(args, seq),
        fused_gate=not args.no_bias_swiglu_fusion,
        fused_rotary=positions == "rope" and not args.no_rope_fusion,
        fused_accumulation=not args.no_gradient_accumulation_fusion,
        fused_loss=(args.cross_entropy_fusion_impl or "native") if args.cross_entropy_loss_fusion else None,
        deterministic=args.deterministic_mode,
        mask=not args.no_create_attention_mask_in_dataloader,
        tensor_parallel=tensor_parallel,
        sequence_parallel=(args.sequence_parallel or experts is not None) and tensor_parallel > 1,
        overlaps_tensor_parallel=args.tp_comm_overlap and tensor_parallel > 1,
        context_parallel=context_parallel,
        exchanges_heads=context_parallel > 1 and any("a2a" in kind for kind in args.cp_comm_type or ()),
        micro_batches=max(whole // (batch * (replicas(args) or 1)), 1) if (whole := args.global_batch_size) else None,
        micro_batch_group=group,
        deferred_logits=(args.wgrad_deferral_limit or 0) if args.defer_embedding_wgrad_compute else None,
    )


def replicas(args: argparse.Namespace) -> int | None:
    """The data-parallel size, where the flags give it."""
    if args.data_parallel_size or args.fsdp > 1 or not (args.nproc_per_node and args.nnodes):
        return args.data_parallel_size or (args.fsdp if args.fsdp > 1 else None)
    each = (args.tensor_model_parallel_size or 1) * (args.pipeline_model_parallel_size or 1)
    return int(args.nproc_per_node * args.nnodes // (each * (args.context_parallel_size or 1))) or None


def _vocabulary(args: argparse.Namespace, tensor_parallel: int, notes: list[str]) -> int:
    tokens = args.padded_vocab_size or args.vocab_size
    if tokens is None:
        kind = args.tokenizer_type or "GPT2BPETokenizer"
        if (tokens := _VOCABULARIES.get(kind)) is None:
            raise ValueError(
                f"The vocabulary is set by the tokenizer ({kind}), which is not read. Give its number of tokens with "
                "--vocab-size."
            )
        notes.append(f"The vocabulary is taken to be {kind}'s usual {tokens:,} tokens. Set another with --vocab-size.")
    multiple = tensor_parallel * (1 if args.padded_vocab_size else args.make_vocab_size_divisible_by or 128)
    return int(-(-tokens // multiple) * multiple)


def _depths(args: argparse.Namespace) -> pipeline.Depths:
    layers, stages = args.num_layers, args.pipeline_model_parallel_size or 1
    limits.require_within("--pipeline-model-parallel-size", stages, limits.LAYERS)
    if stages == 1:
        return ((layers,),)
    if args.pipeline_model_parallel_layout:
        layout = pipeline.expand_layout(args.pipeline_model_parallel_layout)
        if any("m" in chunk for chunk in layout[:-1]):
            args.spec.unmodelled.append("multi-token prediction on a stage of its own")
        return pipeline.split_by_layout(layout, layers, stages)
    spare = int(args.account_for_embedding_in_pipeline_split), int(args.account_for_loss_in_pipeline_split)
    # Megatron-DeepSpeed balances the layers of the types that this names.
    if (method := (args.pp_partition_method or "type:transformer").lower()) != "type:transformer":
        if set(method.removeprefix("type:").split("|")) == {"transformer", "embedding"}:
            spare = 1, 1
        else:
            args.spec.unmodelled.append("--pp-partition-method")
    chunks = args.num_virtual_stages_per_pipeline_rank or 1
    if depth := args.num_layers_per_virtual_pipeline_stage:
        chunks, rest = divmod(layers + sum(spare), depth * stages)
        if rest:
            raise ValueError(f"{stages} stages with chunks of {depth} do not divide {layers} layers. Change one.")
    limits.require_within("The number of virtual stages", stages * chunks, limits.LAYERS + 2)
    ends = args.decoder_first_pipeline_num_layers, args.decoder_last_pipeline_num_layers
    return pipeline.split(layers, stages, chunks, ends, spare if ends == (None, None) else (0, 0))


def _experts(args: argparse.Namespace, ffn: int, notes: list[str]) -> Experts | None:
    if not args.num_experts:
        if (args.expert_model_parallel_size or 1) > 1:
            raise ValueError("--expert-model-parallel-size splits experts, and there are none. Give --num-experts.")
        return None
    limits.require_within("--num-experts", args.num_experts, limits.EXPERTS)
    top_k = args.moe_router_topk or min(2, args.num_experts)
    if top_k > args.num_experts:
        raise ValueError(f"--moe-router-topk {top_k} is more than the {args.num_experts} experts. Change one.")
    if args.moe_token_dispatcher_type == "flex":
        args.spec.unmodelled.append("the flex dispatcher's own buffers")
    capacity = args.moe_expert_capacity_factor
    if capacity is None or capacity <= 0:
        load = 1.0
        notes.append("Routing is taken to be even. A rank whose experts get more tokens needs more.")
    else:
        load = min(capacity, args.num_experts / top_k if args.moe_pad_expert_input_to_capacity else 1.0)
    return Experts(
        count=args.num_experts,
        layers=_routed_layers(args.moe_layer_freq or "1", args.num_layers),
        ffn=args.moe_ffn_hidden_size or ffn,
        top_k=top_k,
        shared_ffn=args.moe_shared_expert_intermediate_size or 0,
        shared_gate=args.moe_shared_expert_gate,
        shared_overlap=args.moe_shared_expert_overlap,
        grouped=args.moe_grouped_gemm,
        gathers=args.moe_token_dispatcher_type in (None, "allgather"),
        fused_permute=args.moe_permute_fusion,
        router_precision=_ROUTER_DTYPES.get(args.moe_router_dtype),
        load=load,
        parallel=args.expert_model_parallel_size or 1,
        tensor_parallel=args.expert_tensor_parallel_size or args.tensor_model_parallel_size or 1,
    )


def _routed_layers(text: str, layers: int) -> tuple[bool, ...]:
    """Every so many layers, or a Python list such as `[0]*3+[1]*58`. Megatron runs that as code; here it is parsed."""
    text = re.sub(r"[\s'\"\\]", "", text)
    try:
        pattern = _evaluate(ast.parse(text, mode="eval").body) if len(text) <= _LONGEST_PATTERN else None
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        pattern = None
    if isinstance(pattern, int) and pattern > 0:
        return tuple(layer % pattern == 0 for layer in range(layers))
    if not isinstance(pattern, list) or any(entry not in (0, 1) for entry in pattern):
        raise ValueError(f"--moe-layer-freq takes a number, or a list such as '[0]*3+[1]*58', not {text[:60]!r}.")
    if len(pattern) != layers:
        raise ValueError(f"--moe-layer-freq lists {len(pattern)} layers, and the model has {layers}. Change one.")
    return tuple(map(bool, pattern))


def _evaluate(node: ast.expr) -> Any:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult):
        left, right = _evaluate(node.left), _evaluate(node.right)
        sizes = [len(item) if isinstance(item, list) else item for item in (left, right)]
        if isinstance(node.op, ast.Add):
            return left + right
        if sizes[0] * sizes[1] <= _LONGEST_PATTERN:
            return left * right
    elif isinstance(node, ast.List):
        return [_evaluate(entry) for entry in node.elts]
    elif isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    raise ValueError("not a pattern")


def _latent(args: argparse.Namespace) -> Latent | None:
    sizes = {
        "query_rank": args.q_lora_rank,
        "key_rank": args.kv_lora_rank,
        "head_size": args.qk_head_dim,
        "rotary_size": args.qk_pos_emb_head_dim,
        "value_size": args.v_head_dim,
    }
    return Latent(**{name: size for name, size in sizes.items() if size}) if args.multi_latent_attention else None


def _fp8(args: argparse.Namespace, target: Target) -> Fp8 | None:
    """Transformer Engine keeps a weight in FP8, and its transpose unless the card can multiply by that in place."""
    if args.fp8_format is None:
        return None
    if (target.capability or 9) < 8.9:
        raise ValueError(f"{target.name} has no FP8, which needs compute capability 8.9. Use --target h100.")
    recipe = args.fp8_recipe or "delayed"
    copies = 1 if recipe in ("delayed", "tensorwise") and (target.capability or 9) >= 10 else 2
    if recipe == "custom" or args.transformer_impl == "local":
        args.spec.unmodelled.append("--fp8-format with a custom recipe or local layers")
    if args.fp8_param_gather and (copies == 1 or args.dtype in (None, "float32")):
        args.spec.unmodelled.append("--fp8-param-gather")
    # With --fp8-param-gather the two copies replace the weight's two bytes.
    return Fp8(0 if args.fp8_param_gather else copies, copies_context=recipe == "delayed")


def _attention(args: argparse.Namespace, dtype: str, target: Target, notes: list[str]) -> str:
    """Transformer Engine, the default, fuses wherever the card has a kernel. It prefers cuDNN's from Hopper on."""
    chosen = {"flash": "flash", "fused": "cudnn"}.get(args.attention_backend)
    kernel = chosen or ("flash" if 8 <= (target.capability or 0) < 9 else "cudnn")
    if args.attention is not None:
        return kernel if args.attention == "fused" else "unfused"
    if args.transformer_impl == "local" or args.attention_backend in ("local", "unfused"):
        if args.use_flash_attn:
            notes.append("Attention is unfused: --use-flash-attn has no effect on Megatron Core's layers.")
        return "unfused"
    if target.capability is None:
        return kernel if args.attention_dropout == 0 else "unfused"
    if dtype == "float32" or target.capability < 8:
        notes.append("Attention is unfused: Megatron's fused kernels need 16 bits and compute capability 8.0.")
        return "unfused"
    return kernel


def _has_float32_softmax(args: argparse.Namespace, seq: int) -> bool:
    """Whether unfused attention computes its softmax in float32, for want of a fused softmax kernel."""
    if args.transformer_impl != "local":
        return not 16 < seq < 16384 or seq % 8 > 0
    widens = args.attention_softmax_in_fp32 or args.apply_query_key_layer_scaling
    return bool(widens and (args.no_masked_softmax_fusion or not 16 < seq <= 4096 or seq % 4))
