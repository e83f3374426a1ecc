"""One node of a run, as coroutines over an injected clock and mailbox.

``train.trainer.Trainer`` is the half that touches the model, on the caller's thread. ``node.Node``
is the half that does everything else, on an event loop. ``handoff`` holds what passes between them.

Each part is given the parts that it needs. It may read their fields, and writes only its own.
"""
