"""Every option, declared once: its default, its help and its check. `--help` reads this folder, so it is light."""
