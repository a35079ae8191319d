"""What lies behind `shardwise.careamics`."""
