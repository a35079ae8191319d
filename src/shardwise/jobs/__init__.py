"""What every job shares: a claim on its target, a runner and a journal."""
