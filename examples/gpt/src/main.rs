//! Trains a small byte-level GPT.

fn main() {}
