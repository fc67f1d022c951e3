"""Steps that the deformable convolutions share."""
