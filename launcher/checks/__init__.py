"""Finding what is wrong with a job, and saying what to do about it."""
