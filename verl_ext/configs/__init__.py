"""Hydra's groups on top of verl's config, and our own settings."""
