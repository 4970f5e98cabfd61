"""Plans an export from the samples' lengths alone: which samples it takes, and how they are packed into rows."""
