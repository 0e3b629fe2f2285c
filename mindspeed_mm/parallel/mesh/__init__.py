"""The process groups of a job. Internal."""
