"""perfkit for Hugging Face Accelerate."""
