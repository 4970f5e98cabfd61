"""Text to ids: the reference tokenizers, the fast engine, and the guard between them."""
