"""The data files that users have, read into rows and checked."""
