"""A config while it is composed: layers of plain values, and the interpolations in them."""
