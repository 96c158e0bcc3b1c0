"""A run's config: composed, completed, and from then on only read."""
