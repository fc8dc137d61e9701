"""Verifiers that read only a part of the KV."""
