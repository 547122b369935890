"""Ray: connecting to it, sizing and checking workers, launching Ray Train, and submitting jobs."""
