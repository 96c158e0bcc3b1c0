"""The maths of a loss and of an advantage. It needs torch alone."""
