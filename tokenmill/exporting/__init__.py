"""`tokenmill.export`: what an export needs of the tokenizer and says to the user. The rest is in `writers/export`."""
