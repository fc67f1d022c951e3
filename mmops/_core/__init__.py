"""Op definitions, backends and the dispatcher between them. Knows no particular op or backend."""
