"""One node's agent: its workers, their restarts, and the rendezvous with other nodes."""
