"""What a run folder holds, and the views of it. Nothing here imports torch."""
