"""The built-in backends. Each subpackage has a `backend`, which the registry finds by itself."""
