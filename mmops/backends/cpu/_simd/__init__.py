"""Vectors, and the steps that move and multiply tiles of them."""
