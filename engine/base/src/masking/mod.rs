//! Hides credentials in what belay stores and shows.
//!
//! [`mask`] finds credentials in any text by their format or their name. [`mask_lines`] hides every value in a file
//! that is known to hold credentials, such as `.env`.

mod credential_files;
mod secrets;

pub use credential_files::{
    begins_private_key, holds_credentials, is_for_credentials, mask_lines, mask_printed,
};
pub use secrets::{MASK, mask, mask_given, mask_named};

use crate::words::shortened;

/// A short excerpt with credentials masked. Masking comes before the final cut, since a credential that is cut may not
/// be recognised.
pub fn excerpt(text: &str) -> String {
    shortened(&mask(&shortened(text.trim(), 4 << 10)), 300)
}
