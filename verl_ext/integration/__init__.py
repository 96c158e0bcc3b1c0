"""The layer that knows verl. See docs/architecture.md for the seams that it uses."""

from typing import Any

# The base of our mixins for verl's classes. A mixin cannot import the class that it extends: that import
# loads the module that registers the mixin, which would find it half made.
Mixin: Any = object
