"""Copying a run to the store at `upload_to` while it trains, and fetching it from there for a resume."""
