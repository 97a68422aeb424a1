"""Shows where every millisecond of a training run goes."""
