"""The built-in corpora. The first line of each class's docstring is what `tokenmill corpora` shows."""
