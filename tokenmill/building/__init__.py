"""`build`: a run whose sink is a store, and that can be resumed and appended to."""
