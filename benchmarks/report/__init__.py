"""Rewrites the tables and charts of the README and of docs/ from the committed results."""
