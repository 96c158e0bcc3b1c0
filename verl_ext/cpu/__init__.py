"""verl on a CPU: a platform, an FSDP engine and a rollout engine, all on verl's interfaces."""
