"""One pytest run across the processes that torchrun has started. Internal."""
