"""`blame --job`: whose fault a past job's failure was, across its nodes."""
