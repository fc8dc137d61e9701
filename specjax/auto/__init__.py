"""The automatic method: several drafters, and a schedule that chooses among them."""
