"""What the launcher knows about a user's model: its blocks, its modes, its weights, and what a pass changes."""
