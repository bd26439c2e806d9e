"""`densecoll bench`: microbenchmarks of the collectives and of the kernels."""
