//! Reads a file that holds credentials without showing them.

use belay_base::error::Result;
use belay_base::masking::{MASK, begins_private_key, is_for_credentials, mask_lines};
use belay_base::path::TreePath;
use belay_base::text::{Encoding, Text};

use crate::files::Files;

const MAX_BYTES: u64 = 16 << 20;

impl Files {
    /// Returns the text of a credentials file or a private key, with its values masked. `None` for any other file.
    pub fn read_masked(&self, path: &TreePath) -> Result<Option<String>> {
        let Some((real, node)) = self.locate(path, true)? else { return Ok(None) };
        let named = [path, &real].into_iter().find(|path| is_for_credentials(path));
        if named.is_none() && !begins_private_key(&self.read(&node, 100)?) {
            return Ok(None);
        }
        let bytes = self.read(&node, MAX_BYTES)?;
        if Encoding::default().is_binary(&bytes) {
            return Ok(Some(MASK.to_owned()));
        }
        let text = belay_base::text::with_line_feeds(&Text::of(&bytes).string);
        let masked = mask_lines(named.unwrap_or(path), text.lines());
        Ok(Some((0..text.lines().count()).map(|number| masked(number) + "\n").collect()))
    }
}
