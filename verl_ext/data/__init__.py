"""Built-in tasks and the grading of their answers."""
