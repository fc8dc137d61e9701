"""Runs other projects' clients against a server. They need the `clients` extra, and not specjax itself."""
