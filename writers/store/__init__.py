"""The store: its folder, manifest and checkpoint, and writing, reading, merging and checking it."""
