"""The layer that knows verl. docs/architecture.md has the seams that it uses."""
