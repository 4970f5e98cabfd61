"""Writes a plan as a trainer's files."""
