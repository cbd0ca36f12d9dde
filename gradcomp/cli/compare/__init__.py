"""`python -m gradcomp compare`: what every method would cost for one model and link."""
