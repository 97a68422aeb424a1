"""Pure functions from records to results. Nothing here imports torch."""
