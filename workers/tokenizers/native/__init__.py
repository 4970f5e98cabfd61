"""Runs tokenizers on the kernel."""
