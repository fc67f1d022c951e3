"""Steps that the RoI pooling kernels share."""
