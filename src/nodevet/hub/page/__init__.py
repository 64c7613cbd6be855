"""The web page of the fleet. It only reads."""
