"""The arithmetic of a pass, behind the one interface in `interface`."""
