"""Appending to, replacing, locking and mapping files. It knows nothing of stores."""
