"""Stores in parts: their shares, whether they make a whole, and merging them."""
