"""One node of a run, as coroutines over an injected clock and mailbox.

``Trainer`` is the half that touches the model, on the caller's thread. ``Node`` is the half that
does everything else, on an event loop. They meet at a ``Desk``.
"""
