"""Rewrites the tables and charts of docs/<family>-performance.md from the committed results."""
