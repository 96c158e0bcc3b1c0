"""Users' files, built-in tasks, and the grading of answers. Nothing here imports torch or verl."""
