"""The parts of `mindspeed-mm verify`."""
