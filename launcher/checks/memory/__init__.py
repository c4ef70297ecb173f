"""Messages that are worked out from the state of a job."""
