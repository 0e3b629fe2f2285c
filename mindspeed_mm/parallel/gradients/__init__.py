"""From each rank's backward pass to the gradients of one device. Internal."""
