"""The filters that work with any corpus."""
