"""Necks, which relate a query to its supports."""
