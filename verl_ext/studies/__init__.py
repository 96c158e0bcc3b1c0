"""Several runs: from a study file to its runs, and from any runs to a report."""
