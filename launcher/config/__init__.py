"""The schema, its rules and their composition. Nothing here imports torch."""
