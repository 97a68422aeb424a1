"""perfkit for PyTorch Lightning."""
