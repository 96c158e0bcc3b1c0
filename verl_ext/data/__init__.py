"""From users' files and built-in tasks to rows in verl's columns."""
