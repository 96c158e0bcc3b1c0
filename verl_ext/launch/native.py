"""Settings of the native libraries under torch, for a run on a CPU."""

import os


def tune_native_libraries() -> None:
    """Call before torch is imported. A user's own values are kept."""
    # By default an idle thread spins for milliseconds, on a core that the run's other processes need.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
