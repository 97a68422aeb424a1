"""What perfkit costs, and how it scales. docs/overhead.md gives the method."""
