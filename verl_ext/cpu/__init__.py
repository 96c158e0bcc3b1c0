"""verl on a CPU: a platform and a rollout engine, on verl's interfaces."""
