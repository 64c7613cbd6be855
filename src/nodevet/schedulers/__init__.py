"""What acts on the verdict. The job gates import this package, so it imports nothing."""
