"""What a process does before its first step. It is loaded as torch is, so it imports little."""
