"""The user's hooks: calling them, and keeping their state and what they log."""
