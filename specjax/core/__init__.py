"""The pure decoder: its parts, its state, and its one loop."""
