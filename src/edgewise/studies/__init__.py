"""What a user can ask for, with a file for each. `stability.py` is the place to start reading."""
