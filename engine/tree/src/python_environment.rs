//! The files of a Python environment that name its project by an absolute path. In a copy of the project they would run,
//! import and install into the original.

use std::path::Path;

use belay_base::error::Result;
use belay_base::path::{TreePath, host_path, path_bytes, spelling_of};
use bstr::ByteSlice;

use crate::snapshot::{Body, Entry};
use crate::view::FolderView;

const SETTINGS: &str = "pyvenv.cfg";
const MAX_SCRIPT: u64 = 1 << 20;

/// The text of the file at `path`, if it is an environment's script, its settings, or the pointer of an editable install.
pub fn script(view: &FolderView, path: &TreePath, entry: &Entry) -> Result<Option<Vec<u8>>> {
    let (directory, name) = (path.parent().unwrap_or_default(), path.name());
    let is_pointer =
        name.ends_with(b".pth") || name.ends_with(b".egg-link") || name.starts_with(b"__editable__");
    let has_the_name =
        name == SETTINGS || directory.name() == "bin" || (directory.name() == "site-packages" && is_pointer);
    if has_the_name && matches!(entry.body, Body::File { size: ..=MAX_SCRIPT, .. }) {
        for above in std::iter::successors(Some(directory), TreePath::parent) {
            if view.entry(&above.join(SETTINGS))?.is_some() {
                return Ok(Some(view.read(entry)?).filter(|text| !text.contains(&0)));
            }
        }
    }
    Ok(None)
}

/// `text` with `to` in place of each mention of the directory `from`. `None` if it has no such mention.
pub fn with_moved_root(text: &[u8], from: &Path, to: &Path) -> Option<Vec<u8>> {
    let (mut moved, mut copied) = (Vec::new(), 0);
    for start in text.find_iter("/") {
        if start < copied || text[..start].last().is_some_and(|before| !b"!=:('\" \n".contains(before)) {
            continue;
        }
        // A quote may end the path, or be a part of it.
        let line = text[start..].lines().next().unwrap_or_default();
        let mut ends = (0..=line.len()).filter(|&end| line.get(end).is_none_or(|next| b"'\"".contains(next)));
        if let Some(root) = ends.find_map(|end| spelling_of(from, host_path(&line[..end]))) {
            moved.extend([&text[copied..start], path_bytes(to)].concat());
            copied = start + path_bytes(root).len();
        }
    }
    (copied > 0).then(|| [&moved, &text[copied..]].concat())
}

#[test]
fn only_whole_mentions_of_the_root_are_moved() {
    let moved = |text: &str| with_moved_root(text.as_bytes(), "/app".as_ref(), "/idea".as_ref());
    assert_eq!(
        moved("#!/app/venv/bin/python\nx = '/app'\n/app").unwrap(),
        b"#!/idea/venv/bin/python\nx = '/idea'\n/idea"
    );
    assert_eq!(moved("/apple /srv/app/lib '/app 2'"), None);
}
