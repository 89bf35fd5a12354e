"""From run folders to a decision: statistics, gates, bundles and reports."""
