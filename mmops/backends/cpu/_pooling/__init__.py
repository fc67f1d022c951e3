"""Steps that the RoI pooling ops share."""
