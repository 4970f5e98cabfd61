"""From stores to a trainer: one plan of the rows, which `export` walks and `mix` reads at random."""
