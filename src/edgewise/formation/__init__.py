"""Training small models on formal languages, and measuring what forms in them."""
