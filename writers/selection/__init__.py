"""Chooses among the samples of finished stores, by their ids, their tokens or a caller's word, and accounts for it."""
