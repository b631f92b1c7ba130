"""Tasks, subtasks and their examples. Text only: nothing here sees a token."""
