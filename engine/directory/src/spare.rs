//! Spare names: the temporary names under which a rewind prepares new files and sets old files aside.

use belay_base::path::TreePath;
use bstr::BString;

const SPARE_PREFIX: &str = ".belay-";

pub(crate) fn spare(token: &str, index: usize) -> BString {
    format!("{SPARE_PREFIX}{token}-{index}").into()
}

/// Whether `path` or an ancestor has a spare name, as a killed rewind leaves behind. Ignore rules must not hide such a
/// path, because recovery has to find it.
pub fn is_spare(path: &TreePath) -> bool {
    let is_spare = |rest: &[u8]| rest.get(8) == Some(&b'-') && rest[..8].iter().all(u8::is_ascii_hexdigit);
    path.parts().any(|name| name.strip_prefix(SPARE_PREFIX.as_bytes()).is_some_and(is_spare))
}
