"""What each type of field makes of its cells."""
