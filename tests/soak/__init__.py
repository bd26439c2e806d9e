"""A long, seeded mix of operations, with every result checked and memory watched: `make soak`."""
