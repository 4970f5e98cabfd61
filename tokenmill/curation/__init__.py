"""`select`: a new store of some of the samples of others."""
