"""The checks of users' arguments, and their messages."""
