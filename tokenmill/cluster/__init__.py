"""A build on many machines: submitting its shards to Slurm, and seeing how they fare."""
