"""From stores to a trainer's files in three steps: choosing and ordering, packing, and writing a format."""
