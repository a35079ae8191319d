"""Pyramids."""

from shardwise.conversion.levels import with_levels as with_levels
