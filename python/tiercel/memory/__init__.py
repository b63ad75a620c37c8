"""What each stage of a command needs, and the budget that it is held to."""
