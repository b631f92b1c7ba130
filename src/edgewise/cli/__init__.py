"""The command line. It only parses, calls and prints."""
