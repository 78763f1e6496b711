"""MQAR, the tracks without token roles, and sixteen hops."""
