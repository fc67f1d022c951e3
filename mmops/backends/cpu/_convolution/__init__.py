"""Steps of the deformable convolutions."""
