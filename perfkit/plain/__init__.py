"""The adapter for a PyTorch loop with no framework."""
