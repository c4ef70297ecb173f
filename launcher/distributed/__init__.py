"""A rank's place among the others: collectives, its heartbeat, shared memory and its device."""
