//! Minimisation by L-BFGS.
