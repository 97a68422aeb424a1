"""The offloader and the bandwidth probes."""
