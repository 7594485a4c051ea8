"""Reads users' files (CSV, xlsx, JSON and others) into rows and requests, and writes results as tables."""
