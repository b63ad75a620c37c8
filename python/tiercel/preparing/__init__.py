"""What a job settles before the engine starts: its memory, canaries, token rows and deadline."""
