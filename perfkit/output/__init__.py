"""Presentation: terminal, HTML, trackers and upload."""
