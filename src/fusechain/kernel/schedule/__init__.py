"""How much of a section one program holds, and when it issues its loads."""
