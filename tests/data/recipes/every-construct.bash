#!/bin/bash
# Each flag's value takes another part of the language. Bash itself is the test's reference.
set -euo pipefail
SIZE=${1:-small}
declare -A WIDTH
WIDTH[small]=64
BETAS=(0.8 "0.98")  # it's an array

case "$SIZE" in
  big | huge) LAYERS=80 ;;
  sm*) LAYERS=$((2 * (1 + 1))) ;;
  *) echo "unknown size" >&2; exit 1 ;;
esac

if [ -z "${DECAY:-}" ]; then DECAY=0.2; fi
if [[ $LAYERS -gt 8 && "$SIZE" != small ]]; then
  PRECISION="--fp16"
elif (( LAYERS == 4 )); then
  PRECISION='--bf16'
else
  PRECISION=
fi
[ "$LAYERS" = 4 ] && CLIP=0.5 || CLIP=2
: "${WARMUP:=$(expr 3 \* 7)}"

ARGS="--num-layers $LAYERS \
  --hidden-size ${WIDTH[$SIZE]}"
ARGS+=" --clip-grad=$CLIP"
UNUSED="--adam-eps 1e-3"

cat >/dev/null <<END
  this isn't a command
END

function launch() {
  local rate=$1
  shift
  cd . && torchrun --nproc_per_node 2 pretrain_gpt.py $ARGS ${PRECISION} --lr "$rate" \
    `# --adam-eps 1e-4` \
    --adam-beta1 "${BETAS[0]}" --adam-beta2 ${BETAS[1]} --weight-decay $DECAY \
    ${MISSING:+--exp-avg-dtype bf16} "$@" 2>&1 | cat
}

for seed in 1; do
  launch 3e-4 --lr-warmup-iters $WARMUP --train-iters $((10 ** 3)) --seed $seed
done
exit 0
torchrun pretrain_gpt.py --lr 1 --min-lr 1 --fp16 --adam-eps 1
