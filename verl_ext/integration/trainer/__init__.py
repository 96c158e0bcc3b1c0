"""verl's trainer with our overrides in `step`, and what they call, none of which needs Ray."""
