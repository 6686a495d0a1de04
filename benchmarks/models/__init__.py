"""A discrete-event simulation of a merge queue, and the planners that are compared in it."""
