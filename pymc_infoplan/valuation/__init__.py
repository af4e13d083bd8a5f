"""The value of a set of runs: one interface, three back ends, and the choice among them."""
