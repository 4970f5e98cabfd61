"""`tokenmill run`: the keywords of `build`, `select` and `export` in a TOML file."""
