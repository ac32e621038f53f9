#!/usr/bin/env bash
# A Megatron-LM launch script, to read with `ckpt estimate @examples/pretrain.sh`. That does not run it.
GPUS=8

torchrun --nnodes 1 --nproc-per-node $GPUS pretrain_gpt.py \
    --num-layers 32 --hidden-size 4096 --num-attention-heads 32 \
    --seq-length 4096 --max-position-embeddings 4096 \
    --micro-batch-size 4 --global-batch-size 256 \
    --tensor-model-parallel-size 2 --use-distributed-optimizer \
    --bf16 --lr 3e-4 --train-iters 100000
