//! Neural-network operations.
