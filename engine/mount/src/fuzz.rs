//! Fuzzes the FUSE requests to a shared folder, which lies beside a file that the guest must not reach.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use belay_base::fuzzing::messages;
use belay_base::path::TreePath;
use belay_wire::fuse;
use zerocopy::IntoBytes;

use super::confined::Confined;
use super::share::Share;

/// Creates the folder `shared` beside the file `secret`, and shares that folder.
pub(super) fn share(is_read_only: bool) -> (tempfile::TempDir, Share) {
    let outer = tempfile::tempdir().unwrap();
    let root = outer.path().canonicalize().unwrap().join("shared");
    fs::create_dir_all(root.join("home/store")).unwrap();
    fs::write(root.join("file"), "inside").unwrap();
    fs::write(outer.path().join("secret"), "outside").unwrap();
    symlink("..", root.join("up")).unwrap();
    symlink("../secret", root.join("leak")).unwrap();
    let hidden = ["home/store", "config/belay"].map(|path| TreePath::default().join(path)).into();
    (outer, Share::new(Confined { root, is_read_only, hidden }, (0, 0), 16))
}

/// Serves the requests in `input`. Each request is one byte of opcode, one byte of node id, and then the body.
pub fn run(input: &[u8]) -> bool {
    let (outer, mut share) = share(false);
    let outside = || {
        let stamp = |name| fs::symlink_metadata(outer.path().join(name)).unwrap();
        ["", "secret"]
            .map(stamp)
            .map(|found| (found.mode(), found.nlink(), found.len(), found.modified().ok()))
    };
    let (before, mut is_understood) = (outside(), true);
    for message in messages(input) {
        let &[opcode, node, ref body @ ..] = message else { continue };
        let header =
            fuse::Header { unique: 2, opcode: opcode.into(), node: node.into(), ..fuse::Header::default() };
        let reply = share.serve(&[header.as_bytes(), body].concat()).unwrap().unwrap();
        assert!(!reply.ends_with(b"outside") || memchr::memmem::find(input, b"side").is_some());
        is_understood &= reply[4..8] == [0; 4];
    }
    assert_eq!(outside(), before);
    is_understood
}

#[test]
fn seeds_are_understood_and_past_findings_do_no_harm() {
    belay_base::fuzzing::replay("fuse", run);
}
