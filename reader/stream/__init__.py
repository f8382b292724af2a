"""`Stream`: its sources, its schedule of steps, its states and its rank."""
