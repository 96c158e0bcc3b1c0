"""Run folders, studies, and what is made from them. Nothing here imports torch or verl."""
