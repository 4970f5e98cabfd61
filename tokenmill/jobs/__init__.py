"""Ready-made jobs, each a few steps over the pipeline and the exporter."""
