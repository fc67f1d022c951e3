"""Steps of deformable attention."""
