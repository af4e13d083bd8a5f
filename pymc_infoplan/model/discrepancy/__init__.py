"""A smooth unknown function of the action, added to the location of an outcome."""
