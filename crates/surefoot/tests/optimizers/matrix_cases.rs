//! The matrix methods' rows of the table.

use crate::cases::Case;

pub fn all() -> Vec<Case> {
    Vec::new()
}
