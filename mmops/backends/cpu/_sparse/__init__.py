"""Steps that the sparse layers share."""
