"""The step, and the loop of epochs and rounds around it."""
