"""Stop, resume and change a run, and bar a learner from it, from anywhere that reaches its mailbox.

Each function blocks until the log holds the order, and returns the round whose record does. Every
node obeys it from the next round on, and so does any node that joins later.
"""

from gradientmail.steering._orders import change, evict, readmit, resume, stop

__all__ = ["change", "evict", "readmit", "resume", "stop"]
