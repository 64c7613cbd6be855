"""What faults cost over a period."""
