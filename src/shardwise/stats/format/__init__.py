"""How statistics are stored. `docs/stats-format.md` defines it."""
