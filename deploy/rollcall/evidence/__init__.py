"""Turns run folders into a decision, through statistics, gates, bundles and reports."""
