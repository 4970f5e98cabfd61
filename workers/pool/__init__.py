"""An ordered map over batches, on forked processes that know nothing of rows or tokens."""
