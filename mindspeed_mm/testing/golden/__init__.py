"""Golden tests, which compare with recordings of earlier results. Internal."""
