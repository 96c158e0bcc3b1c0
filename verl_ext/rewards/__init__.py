"""Graders, and the guard and the trial that every reward function goes through."""
