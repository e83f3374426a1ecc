"""The real runtime under a simulated clock and network, from one seed. Not a public interface."""
