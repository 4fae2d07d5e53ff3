//! Reads a file as text, whole or with its credentials masked.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::masking::{MASK, begins_private_key, is_for_credentials, mask_lines};
use belay_base::path::TreePath;
use belay_base::text::{Encoding, Text};

use crate::files::{FileKind, Files, Node};

const MAX_BYTES: u64 = 16 << 20;

impl Files {
    /// Reads a whole text file. Fails for a binary or very large file, and for a path that is no file.
    pub fn read_text(&self, path: &TreePath, encoding: Encoding) -> Result<String> {
        self.text_of(path, &self.get(path, true)?, encoding)
    }

    /// Like [`read_text`](Self::read_text), for a node that has been found already.
    pub fn text_of(&self, path: &TreePath, node: &Node, encoding: Encoding) -> Result<String> {
        let refuse = |why: &str| Err(Error::new(ErrorKind::UnknownPath, format!("{path} {why}")));
        if node.kind != FileKind::File {
            return refuse("is not a file");
        }
        if node.size > MAX_BYTES {
            return refuse("is too large to read as text");
        }
        let bytes = self.read(node, MAX_BYTES)?;
        if encoding.is_binary(&bytes) { refuse("is not text") } else { Ok(encoding.decode(&bytes).string) }
    }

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
