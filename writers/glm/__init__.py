"""GLM's classes and helpers for lazy stores, with their original signatures."""
