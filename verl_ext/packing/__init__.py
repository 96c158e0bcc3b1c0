"""Ways to leave out work that cannot change the gradient. They need torch alone."""
