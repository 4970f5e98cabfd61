"""A build on many machines: submitting its shards to Slurm, and reading their status."""
