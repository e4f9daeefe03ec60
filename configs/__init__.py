"""Package data: campaigns, device facts and shipped winners."""
