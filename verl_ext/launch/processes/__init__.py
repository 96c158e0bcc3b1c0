"""Start Ray and its workers quietly and quickly, and end them all."""
