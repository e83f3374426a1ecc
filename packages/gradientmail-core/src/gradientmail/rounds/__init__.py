"""Who closes a round, when it is ready and what to sweep. Functions of state and time, no I/O."""
