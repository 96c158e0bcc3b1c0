"""The workers that hold the model, and their checkpoints."""
