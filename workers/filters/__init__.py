"""The filters that work with any corpus. Each has a timing, and gives a reason for what it drops."""
