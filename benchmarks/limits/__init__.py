"""How far each case is from the least time that this machine needs for the work that the call does."""
