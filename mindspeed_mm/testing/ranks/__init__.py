"""A pool of rank processes that run the functions of tests. Internal."""
