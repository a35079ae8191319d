"""Fixtures for servers on the loopback interface."""
