#!/bin/bash
# A sharded build with plain sbatch:  sbatch examples/shards.sbatch INPUT STORE TOKENIZER
# Submit it again after a failure or a time limit: finished shards return at once, and the others resume.
#SBATCH --array=0-3
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00

# The count is written out, so that `sbatch --array=2` can run one shard again.
exec tokenmill build "$1" -o "$2" -t "$3" --shard "$SLURM_ARRAY_TASK_ID/4"
