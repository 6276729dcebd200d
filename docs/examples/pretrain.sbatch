#!/usr/bin/env bash
# Two nodes of four GPUs. Prepare the corpus first, and submit from a folder that all nodes share:
#   tenfold stage=prepare data=wikipedia data.corpus=enwiki.xml.bz2
#   sbatch pretrain.sbatch
# The run saves and exits before the time limit. Submit it again to go on, with any number of nodes.
#SBATCH --job-name=tenfold
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=08:00:00
set -euo pipefail

leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --kill-on-bad-exit=1 .venv/bin/python -m torch.distributed.run \
    --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$leader:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m tenfold.run stage=pretrain recipe=fast backend=compile \
    train.tokens=6e9 train.tokens_per_step=262144 train.max_hours=7.75
