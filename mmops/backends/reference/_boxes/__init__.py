"""Steps that the kernels for overlaps and suppression share."""
