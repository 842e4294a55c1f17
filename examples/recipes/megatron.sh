#!/bin/bash
# An 8B decoder on four nodes, for: optbench run --from megatron.sh
NODES=4
TP=2
LR=${LR:-3e-4}

MODEL_ARGS=(
  --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --swiglu
  --num-attention-heads 32 --group-query-attention --num-query-groups 8
  --position-embedding-type rope --untie-embeddings-and-output-weights
  --disable-bias-linear --normalization RMSNorm --vocab-size 128256 --seq-length 8192
)
OPTIMIZER_ARGS=(
  --lr "$LR" --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-iters 50 --train-iters 20000
  --adam-beta2 0.95 --weight-decay 0.1 --bf16
  --use-distributed-optimizer --use-precision-aware-optimizer
)

torchrun --nnodes "$NODES" --nproc_per_node 8 pretrain_gpt.py \
  "${MODEL_ARGS[@]}" "${OPTIMIZER_ARGS[@]}" \
  --tensor-model-parallel-size "$TP" --pipeline-model-parallel-size 2 --sequence-parallel \
  --global-batch-size 512 --data-path "$DATA"
