"""How `explain` tests one prediction: runs.py patches one prompt, and the other files choose what to patch."""
