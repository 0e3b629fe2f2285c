"""Model families, composed from the layers in `mindspeed_mm.models.common`."""
