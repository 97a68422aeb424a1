"""How often the top finding is right, and how well its speed-up is predicted.

docs/findings.md states the method, and holds the table.
"""
