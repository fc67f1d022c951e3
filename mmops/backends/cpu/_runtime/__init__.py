"""Compiling, caching and starting kernels, and their memory."""
