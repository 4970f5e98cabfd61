"""Slurm: its commands, and the batch script. It schedules, and we do not."""
