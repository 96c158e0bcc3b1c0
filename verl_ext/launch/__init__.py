"""From a command line to a finished run: variables, checks, Ray, and what the user sees."""
