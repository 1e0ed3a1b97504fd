"""The parts that formats are made of. Each can be read, written, and held by a grammar."""
