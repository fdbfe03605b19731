"""Reports on finished runs: the HTML page, comparison tables, and scores of external outputs."""
