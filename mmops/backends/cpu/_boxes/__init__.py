"""Steps that the box ops share."""
