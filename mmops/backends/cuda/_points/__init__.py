"""Steps that the point-cloud kernels share."""
