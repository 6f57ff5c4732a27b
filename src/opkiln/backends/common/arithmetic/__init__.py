"""Elementwise arithmetic, written once for every back end that generates code: see `lanes`."""
