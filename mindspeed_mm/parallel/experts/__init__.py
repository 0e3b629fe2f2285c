"""Send tokens to the ranks that hold their experts, and bring the results back. Internal."""
