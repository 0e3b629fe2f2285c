"""The dispatch of tokens to the ranks that hold their experts. Internal."""
