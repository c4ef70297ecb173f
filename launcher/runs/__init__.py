"""A run folder's files, and the progress display, report and loggers that read them. Nothing here imports torch."""
