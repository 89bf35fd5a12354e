"""Reports a sweep as one page, with Markdown, CSV and JSON beside it."""
