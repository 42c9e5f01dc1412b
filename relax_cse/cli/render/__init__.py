"""Findings, as they appear on a terminal or a page."""
