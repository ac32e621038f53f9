"""Peaks that NVIDIA measured on 8 H100s: the golden values of Megatron-LM's functional tests.

Each run is a folder of `tests/functional_tests/test_cases`. Its flags are those of `model_config.yaml` that bear on
memory. Its peak is the last `mem-max-allocated-bytes` of `golden_values_dev_dgx_h100.json`, which the last rank logs.
"""

from typing import NamedTuple


class Run(NamedTuple):
    folder: str
    commits: str  # of the config, and of the golden values
    peak: int
    flags: str
    left_out: str = ""  # what the run has beside these, for which `ckpt estimate` answers "unknown"

    @property
    def title(self) -> str:
        return f"{self.left_out}: `{self.folder}`".removeprefix(": ")

    @property
    def command(self) -> list[str]:
        words = f"{ALL} {self.flags}".split() + ["--bf16"] * ("--fp16" not in self.flags)
        stages = int(words[words.index(PP) + 1]) if PP in words else 1
        return [*words, "--pipeline-stage", str(stages - 1)]


TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
CP, EP = "--context-parallel-size", "--expert-model-parallel-size"
ALL = "--target h100 --nproc-per-node 8 --nnodes 1"
SMALL = (
    "--num-layers 12 --hidden-size 512 --num-attention-heads 8 --micro-batch-size 4 --global-batch-size 32 "
    "--seq-length 1024 --no-gradient-accumulation-fusion"
)
LARGE = (
    "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --group-query-attention --num-query-groups 8 "
    "--untie-embeddings-and-output-weights --global-batch-size 8 --seq-length 8192 --vocab-size 131072 "
    "--use-distributed-optimizer --deterministic-mode --no-gradient-accumulation-fusion"
)
UNFUSED = "--attention-backend unfused"
EXACT = "--deterministic-mode"
EIGHT = f"{SMALL} --num-experts 8 --moe-grouped-gemm --disable-bias-linear --use-distributed-optimizer"
LATENT = (
    f"{TP} 2 {PP} 2 {EP} 4 --expert-tensor-parallel-size 1 {UNFUSED} --use-distributed-optimizer "
    "--sequence-parallel --disable-bias-linear --no-rope-fusion --seq-length 4096 --ffn-hidden-size 4096 "
    "--num-attention-heads 32 --kv-channels 128 --position-embedding-type rope "
    "--make-vocab-size-divisible-by 3232 --normalization RMSNorm --swiglu --untie-embeddings-and-output-weights "
    "--multi-latent-attention --attention-dropout 0 --hidden-dropout 0 --qk-layernorm --num-experts 32 "
    "--moe-ffn-hidden-size 1024 --moe-shared-expert-intermediate-size 1024 --moe-router-topk 4 "
    "--moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-router-dtype fp32 --moe-permute-fusion "
    "--q-lora-rank 1536 --kv-lora-rank 512"
)
DEEPSEEK = (
    f"{LATENT} --num-virtual-stages-per-pipeline-rank 4 --micro-batch-size 4 --global-batch-size 32 --num-layers 16 "
    "--hidden-size 1024 --cross-entropy-loss-fusion --mtp-num-layers 1 --moe-layer-freq ([0]*1+[1]*15)"
)
OFFLOADED = (
    f"{LATENT} --micro-batch-size 1 --global-batch-size 8 --num-layers 15 --hidden-size 1024 "
    "--moe-layer-freq ([0]*3+[1]*12) --recompute-granularity selective "
    "--recompute-modules layernorm mla_up_proj mlp moe_act"
)

DENSE = [
    Run(
        "gpt3_7b_tp1_pp4_memory_speed", "1739859 3c0530b", 60_518_293_504,
        f"{LARGE} {PP} 4 --num-layers-per-virtual-pipeline-stage 1",
    ),
    Run("gpt3_7b_tp4_pp1_memory_speed", "1739859 0689f2c", 57_143_791_616, f"{LARGE} {TP} 4 --micro-batch-size 2"),
    Run(
        "gpt3_mcore_te_tp1_pp1_dist_optimizer_no_mmap_bin_files", "5739fce 073db75", 4_702_430_208,
        f"{SMALL} {UNFUSED} {EXACT} --use-distributed-optimizer",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp1_resume_torch_dist_uniform_full_recompute", "21918ef 08165ab", 2_561_334_272,
        f"{SMALL} {EXACT} --recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp4_vp1", "16d8552 08165ab", 4_148_526_592,
        f"{SMALL} {UNFUSED} {EXACT} {PP} 4 --num-layers-per-virtual-pipeline-stage 1",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp4_vp1_uneven_pipeline", "2ec81e5 08165ab", 2_415_566_336,
        f"{SMALL} {UNFUSED} {PP} 4 --untie-embeddings-and-output-weights --decoder-first-pipeline-num-layers 2 "
        "--decoder-last-pipeline-num-layers 2",
    ),
    Run(
        "gpt3_mcore_tp1_pp2", "054171a 1296a81", 3_637_371_904,
        f"{SMALL} {EXACT} {PP} 2 --transformer-impl local --apply-query-key-layer-scaling",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp2_cp2", "00611e6 18e9536", 935_777_792,
        f"{SMALL} {TP} 2 {PP} 2 {CP} 2 --sequence-parallel --hidden-dropout 0 --attention-dropout 0 "
        "--attention-backend flash --vocab-size 50257",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp2_mla", "5739fce 00611e6", 1_248_256_512,
        f"{SMALL} {UNFUSED} {EXACT} {TP} 2 {PP} 2 --sequence-parallel --num-layers 4 --multi-latent-attention "
        "--q-lora-rank 192 --kv-lora-rank 64 --qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16 "
        "--untie-embeddings-and-output-weights",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp2_cross_entropy_loss_fusion", "58585a1 36dbfbf", 1_840_523_776,
        f"{SMALL} {TP} 2 {PP} 2 --cross-entropy-loss-fusion",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp4_resume_torch_dist_swiglu", "1e55cd4 09b21d5", 2_211_485_184,
        f"{SMALL} {EXACT} {PP} 4 --swiglu",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp2_resume_torch_dist_rope_embeddings", "06c75e6 08165ab", 2_596_141_056,
        f"{SMALL} {EXACT} {PP} 2 --position-embedding-type rope",
    ),
    Run(
        "gpt3_weekly_dgx_h100_mcore_tp2_pp2_current_scaling_native_fp8_tp_pp_sp_tp_overlap", "24a1fe0 a01eb41",
        849_621_504,
        f"{SMALL} {EXACT} {TP} 2 {PP} 2 --sequence-parallel --micro-batch-size 2 --global-batch-size 128 "
        "--fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather --use-distributed-optimizer "
        "--normalization RMSNorm --tp-comm-overlap",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp1_resume_torch_dist_cp2_nondeterministic", "6eecca6 1296a81", 1_233_807_360,
        f"{SMALL} {TP} 2 {CP} 2 --sequence-parallel --hidden-dropout 0 --attention-dropout 0 "
        "--attention-backend flash",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp4_vp1_dist_optimizer_overlap_grad_reduce_param_gather_overlap_optimizer",
        "5739fce 000a717", 3_942_493_696,
        f"{SMALL} {UNFUSED} {EXACT} {PP} 4 --num-layers-per-virtual-pipeline-stage 1 --use-distributed-optimizer",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp2_resume_torch_dist_rope_embeddings_interleaved_no_fusion",
        "2ec81e5 08165ab", 2_599_286_784,
        f"{SMALL} {PP} 2 --position-embedding-type rope --no-rope-fusion",
    ),
    Run(
        "gpt3_mcore_te_tp4_pp1_resume_torch_dist_qk_layernorm_test_mode", "028bc74 08165ab", 1_177_314_304,
        f"{SMALL} {EXACT} {TP} 4 --qk-layernorm",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp4_vp2_account_for_embedding_loss_in_pipeline_split", "70ff08a 08165ab", 2_841_169_408,
        f"{SMALL} {UNFUSED} {EXACT} {PP} 4 --num-layers 6 --num-virtual-stages-per-pipeline-rank 2 "
        "--untie-embeddings-and-output-weights --account-for-embedding-in-pipeline-split "
        "--account-for-loss-in-pipeline-split",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp1_resume_torch_dist_multi_dist_optimizer_instances", "1e55cd4 08165ab", 1_684_322_304,
        f"{SMALL} {EXACT} {TP} 2 --use-distributed-optimizer --num-distributed-optimizer-instances 2",
    ),
    Run(
        "gpt3_mcore_tp4_pp1_resume_torch_dist", "5739fce 0eebdba", 1_598_662_656,
        f"{SMALL} {EXACT} {TP} 4 --fp16 --transformer-impl local --apply-query-key-layer-scaling",
    ),
    Run(
        "gpt3_weekly_dgx_h100_mcore_tp4_cp2_native_fp8_tp_sp_cp_tp_overlap", "72a2714 020c805", 428_612_096,
        f"{SMALL} {EXACT} {TP} 4 {CP} 2 --sequence-parallel --micro-batch-size 2 --global-batch-size 128 "
        "--fp8-format hybrid --fp8-param-gather --use-distributed-optimizer",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp2_resume_torch_dist_defer_embedding_wgrad_compute", "5739fce 08165ab", 1_895_836_160,
        f"{SMALL} {EXACT} {TP} 2 {PP} 2 --gradient-accumulation-fusion --defer-embedding-wgrad-compute "
        "--wgrad-deferral-limit 2",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp4_vp1_tunable_overlap", "1e55cd4 2554901", 4_622_615_552,
        f"{SMALL} {UNFUSED} {EXACT} {PP} 4 --num-layers-per-virtual-pipeline-stage 1 --global-batch-size 40 "
        "--microbatch-group-size-per-virtual-pipeline-stage 5",
    ),
]  # fmt: skip
EXPERTS = [
    Run(
        "gpt3_mcore_te_tp2_pp2_ep4_etp1_memory_speed", "017ae20 10852d7", 59_017_916_416,
        DEEPSEEK,
    ),
    Run(
        "gpt3_mcore_te_tp2_pp2_ep4_etp1_mtp_resume_torch_dist_fp8", "2efc870 1a6396e", 57_470_353_408,
        f"{DEEPSEEK} --fp8-format hybrid --fp8-recipe tensorwise",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp1_te_8experts2parallel_ddp_average_in_collective", "7431eb7 31dd771", 3_249_972_736,
        f"{EIGHT} {UNFUSED} {EXACT} {TP} 2 {EP} 2 --sequence-parallel --moe-router-topk 1",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp1_te_8experts2parallel_overlap_grad_reduce_param_gather_groupedGEMM", "621b29f 2356d58",
        3_301_001_728, f"{EIGHT} {UNFUSED} {TP} 2 {EP} 2 --sequence-parallel --moe-router-topk 1",
    ),
    Run(
        "gpt3_mcore_tp2_pp2_ep2_te_4experts2parallel", "2ec81e5 0a7ce7c", 2_112_551_936,
        f"{SMALL} {TP} 2 {PP} 2 {EP} 2 --transformer-impl local --sequence-parallel --num-experts 4 "
        "--moe-router-topk 1 --disable-bias-linear",
    ),
    Run(
        "gpt3_moe_mcore_te_tp4_ep2_etp2_pp2_resume_torch_dist_dist_optimizer", "017ae20 0fa48ac", 1_165_244_928,
        f"{EIGHT} {TP} 4 {PP} 2 {EP} 2 --expert-tensor-parallel-size 2 --sequence-parallel --moe-router-dtype fp32 "
        "--moe-token-dispatcher-type alltoall --moe-ffn-hidden-size 1024 --moe-shared-expert-intermediate-size 512",
    ),
    Run(
        "gpt3_moe_mcore_te_ep8_resume_torch_dist_dist_optimizer", "0057095 01b9cb2", 3_392_057_856,
        f"{EIGHT} {EXACT} {EP} 8 --moe-router-dtype fp32 --moe-ffn-hidden-size 1024",
    ),
    Run(
        "gpt3_moe_mcore_te_ep8_resume_torch_dist_muon", "1ca4dcf 08165ab", 3_625_479_168,
        f"{SMALL} {EXACT} {EP} 8 --num-experts 8 --moe-grouped-gemm --disable-bias-linear --moe-router-dtype fp32 "
        "--moe-ffn-hidden-size 1024 --optimizer muon",
    ),
    Run(
        "gpt3_mcore_tp2_cp2_pp2_ep2_te_4experts2parallel", "1e55cd4 089daca", 1_114_966_528,
        f"{SMALL} {EXACT} {TP} 2 {PP} 2 {CP} 2 {EP} 2 --sequence-parallel --num-experts 4 --moe-router-topk 1 "
        "--attention-backend flash --disable-bias-linear",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp1_resume_torch_dist_te_8experts2parallel_multi_dist_optimizer_instances",
        "16d8552 08165ab", 2_520_246_272,
        f"{SMALL} {EXACT} {TP} 2 {EP} 2 --sequence-parallel --num-experts 8 --moe-router-topk 1 "
        "--disable-bias-linear --use-distributed-optimizer --num-distributed-optimizer-instances 2",
    ),
    Run(
        "gpt3_mcore_cp2_pp2_ep2_te_4experts2parallel_nondeterministic", "2ec81e5 256f606", 2_050_646_016,
        f"{SMALL} {PP} 2 {CP} 2 {EP} 2 --hidden-dropout 0 --attention-dropout 0 --num-experts 4 --moe-router-topk 1 "
        "--attention-backend flash --disable-bias-linear",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp2_resume_torch_dist_reshard_2x1x4_te_8experts2parallel_dist_optimizer",
        "09b21d5 09eb91e", 2_834_290_176,
        f"{SMALL} {PP} 2 {EP} 2 --num-experts 8 --moe-router-topk 1 --disable-bias-linear "
        "--use-distributed-optimizer",
    ),
    Run(
        "gpt3_moe_mcore_te_ep8_resume_torch_dist_dist_muon_param_layout", "017ae20 5fa44cd", 3_278_233_088,
        f"{EIGHT} {EP} 8 --moe-router-dtype fp32 --moe-ffn-hidden-size 1024 --optimizer muon",
    ),
]  # fmt: skip
UNKNOWN = [
    Run(
        "gpt3_mcore_te_tp2_zp_z3_resume_fsdp_dtensor", "3fe5d15 08165ab", 1_469_652_992,
        f"{SMALL} {EXACT} {TP} 2 --use-distributed-optimizer", "Megatron's FSDP",
    ),
    Run(
        "gpt3_mcore_te_tp2_zp_z3_resume_torch_dist_te_8experts2parallel_top2router", "000a717 13edb58", 2_370_209_280,
        f"{EIGHT} {EXACT} {TP} 2 {EP} 2 --sequence-parallel", "Megatron's FSDP",
    ),
    Run(
        "gpt3_moe_mcore_te_ep8_resume_torch_dist_dist_muon", "03034e6 08165ab", 3_526_288_384,
        f"{EIGHT} {EXACT} {EP} 8 --moe-router-dtype fp32 --moe-ffn-hidden-size 1024 --optimizer muon",
        "Muon's states placed by layer",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp1_gdn", "323c5bd 54afe06", 2_467_083_264,
        f"{SMALL} {UNFUSED} {EXACT} {TP} 2 --sequence-parallel --num-layers 6 --untie-embeddings-and-output-weights "
        "--group-query-attention --num-query-groups 2 --swiglu --position-embedding-type rope --no-rope-fusion "
        "--disable-bias-linear --num-experts 32 --moe-ffn-hidden-size 64 --moe-shared-expert-intermediate-size 64 "
        "--moe-shared-expert-gate --moe-router-topk 8 --moe-router-dtype fp32", "Gated delta layers",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp1_te_a2a_ovlp_8experts_etp1_ep4", "1e55cd4 0fba364", 4_066_991_616,
        f"{SMALL} {UNFUSED} {EXACT} {TP} 2 {EP} 4 --expert-tensor-parallel-size 1 --sequence-parallel "
        "--num-experts 8 --moe-grouped-gemm --disable-bias-linear --moe-token-dispatcher-type alltoall",
        "Overlapped all-to-all",
    ),
    Run(
        "gpt3_mcore_te_tp1_pp1_te_4experts_groupedGEMM_op_fuser", "093caf1 07d74b0", 2_949_393_920,
        f"{SMALL} {EXACT} --num-layers 4 --swiglu --num-experts 4 --moe-router-topk 1 --moe-grouped-gemm "
        "--disable-bias-linear", "The operator fuser",
    ),
    Run(
        "gpt3_moe_mcore_te_tp4_ep2_etp2_pp2_scoped_cudagraph", "00611e6 00611e6", 1_196_239_360,
        f"{EIGHT} {EXACT} {TP} 4 {PP} 2 {EP} 2 --expert-tensor-parallel-size 2 --sequence-parallel "
        "--hidden-dropout 0 --attention-dropout 0 --num-layers 13 --micro-batch-size 2 --mtp-num-layers 1 "
        "--position-embedding-type rope --untie-embeddings-and-output-weights "
        "--pipeline-model-parallel-layout Et|(tt|)*6mL --moe-token-dispatcher-type alltoall --moe-router-dtype fp32 "
        "--moe-ffn-hidden-size 1024 --moe-shared-expert-intermediate-size 512 --moe-layer-freq ([0]*4+[1]*9) "
        "--moe-permute-fusion --fp8-format hybrid --fp8-recipe blockwise --recompute-granularity selective "
        "--recompute-modules moe_act", "CUDA graphs, and end layers outside FP8",
    ),
    Run(
        "gpt3_mcore_te_tp2_pp2_ep4_etp1_resume_torch_dist_attn_cudagraph", "533b1b7 0ae7aa6", 41_201_033_216,
        f"{LATENT} --micro-batch-size 4 --global-batch-size 32 --num-layers 16 --hidden-size 512 "
        "--moe-layer-freq ([0]*1+[1]*15) --num-virtual-stages-per-pipeline-rank 4 --cross-entropy-loss-fusion "
        "--fp8-format hybrid --fp8-recipe tensorwise", "CUDA graphs",
    ),
    Run(
        "gpt3_moe_mcore_te_tp2_pp2_ep4_etp1_fine_grained_offloading", "0f3b928 07637e7", 8_255_527_424,
        f"{OFFLOADED} --pipeline-model-parallel-layout Et*3|(tt|)*6mL --mtp-num-layers 1",
        "Offloading, and overlapped all-to-all",
    ),
    Run(
        "gpt3_moe_mcore_te_tp2_pp2_ep4_etp1_no_mtp_no_a2a_ovlp_fine_grained_offloading", "13376d1 0c901a8",
        7_202_046_464, f"{OFFLOADED} --pipeline-model-parallel-layout Et*3|(tt|)*6L", "Offloading",
    ),
]  # fmt: skip
