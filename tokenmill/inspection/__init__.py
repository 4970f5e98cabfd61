"""Seeing the data: a dry run before a build, and samples, figures and a report after it."""
