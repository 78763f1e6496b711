"""The generated tasks: chains, programs and MQAR."""
