"""What ranks compare in order to notice that their inputs differ. Internal."""
