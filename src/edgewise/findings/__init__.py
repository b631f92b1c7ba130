"""What a result says in plain sentences, with a file for each command."""
