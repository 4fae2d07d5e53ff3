//! Reads the fields of a FUSE request.

use bstr::{BStr, ByteSlice};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The bytes after a request's header. Each method consumes bytes from the front.
pub(super) struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    pub(super) fn take<T: FromBytes>(&mut self) -> Result<T, Errno> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = rest;
        Ok(value)
    }

    pub(super) fn text(&mut self) -> Result<&'a BStr, Errno> {
        let (text, rest) = self.0.split_once_str("\0").ok_or(Errno::INVAL)?;
        self.0 = rest;
        Ok(text.as_bstr())
    }

    /// Reads one path component. Rejects an empty name, `.`, `..` and slashes, so the name can only lead to a child.
    pub(super) fn name(&mut self) -> Result<&'a BStr, Errno> {
        let name = self.text()?;
        let is_plain = !matches!(&**name, b"" | b"." | b"..") && !name.contains(&b'/');
        if is_plain { Ok(name) } else { Err(Errno::INVAL) }
    }
}

pub(super) fn bytes(value: impl IntoBytes + Immutable) -> Vec<u8> {
    value.as_bytes().to_vec()
}
