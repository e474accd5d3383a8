"""The run folder, which is all the state that a run has."""
