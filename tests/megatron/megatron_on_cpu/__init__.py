"""verl's Megatron engine on CPU ranks. ci/megatron.sh puts this package, and Megatron, on the path."""
