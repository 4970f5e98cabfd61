"""Runs a reader on the pipeline: rows in, filtered and counted samples out."""
