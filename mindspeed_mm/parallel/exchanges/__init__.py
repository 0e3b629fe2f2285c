"""The collectives that move tensors between ranks. Internal."""
