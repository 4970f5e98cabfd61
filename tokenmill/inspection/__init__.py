"""Inspection: a dry run before a build, and samples, figures, a report and verification after it."""
