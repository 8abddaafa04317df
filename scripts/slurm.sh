#!/bin/bash
# A sweep over four machines. Submit it from a folder that they all share: sbatch scripts/slurm.sh sweep.toml runs/a
# If the job is killed, submit it again, on any number of machines: it goes on from its checkpoints.
# Each machine runs one process, which uses all its cores and all its GPUs. Ask for those: sbatch --gpus-per-node=4 ...
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue

# Whatever the site's defaults, no task is bound to one core.
srun --cpu-bind=none jaxpomdp train --config "$1" --out "$2" --distributed
