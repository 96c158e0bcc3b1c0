"""The layer that knows verl. See docs/architecture.md for the seams that it uses."""
