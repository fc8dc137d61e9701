"""What some methods must know of a device or a pair of models before they can run."""
