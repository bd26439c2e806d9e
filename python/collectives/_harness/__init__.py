"""What `densecoll bench` and `densecoll doctor` share: they start ranks, and check results."""
