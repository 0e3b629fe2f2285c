"""Compare a module in a parallel layout with the same module on one device. Internal."""
