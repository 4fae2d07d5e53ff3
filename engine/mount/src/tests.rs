//! Tests requests that no kernel would send, but that a guest could send by replacing the guest agent.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use belay_wire::fuse;
use belay_wire::fuse::opcode;
use proptest::prelude::*;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::fuzz::share;
use super::nodes::ROOT;
use super::share::Share;

const TOP: u64 = ROOT.0;

fn ask(share: &mut Share, opcode: u32, node: u64, parts: &[&[u8]]) -> Result<Vec<u8>, Errno> {
    let header = fuse::Header { opcode, node, unique: 2, ..fuse::Header::default() };
    let reply = share.serve(&[header.as_bytes(), &parts.concat()].concat()).unwrap().unwrap();
    match i32::read_from_bytes(&reply[4..8]).unwrap() {
        0 => Ok(reply[16..].to_vec()),
        error => Err(Errno::from_raw_os_error(-error)),
    }
}

fn find(share: &mut Share, parent: u64, name: &str) -> Result<u64, Errno> {
    ask(share, opcode::LOOKUP, parent, &[name.as_bytes(), b"\0"])
        .map(|entry| u64::read_from_prefix(&entry).unwrap().0)
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::symlink_metadata(path).unwrap().permissions().mode() & 0o7777
}

fn chmod(mode: u32) -> Vec<u8> {
    super::body::bytes(fuse::SetAttrIn { valid: fuse::SET_MODE, mode, ..fuse::SetAttrIn::default() })
}

#[test]
fn no_name_link_or_rename_leads_outside() {
    let (outer, mut share) = share(false);
    let (share, before) = (&mut share, fs::metadata(outer.path().join("secret")).unwrap());
    for name in ["..", ".", "", "../secret", "up/secret", "/etc"] {
        assert_eq!(find(share, TOP, name), Err(Errno::INVAL), "{name}");
    }
    let (up, leak) = (find(share, TOP, "up").unwrap(), find(share, TOP, "leak").unwrap());
    assert_eq!(find(share, up, "secret"), Err(Errno::STALE));
    assert!(ask(share, opcode::OPEN, leak, &[&[0; 8]]).is_err());
    assert!(
        ask(share, opcode::READ, leak, &[fuse::TransferIn { size: 9, ..Default::default() }.as_bytes()])
            .is_err()
    );
    assert!(ask(share, opcode::SETATTR, leak, &[&chmod(0o777)]).is_err());
    assert!(ask(share, opcode::RENAME, TOP, &[up.as_bytes(), b"file\0secret\0"]).is_err());
    let epoch = fuse::SetAttrIn { valid: fuse::SET_TIMES[1].0, ..Default::default() };
    ask(share, opcode::SETATTR, leak, &[epoch.as_bytes()]).unwrap();
    ask(share, opcode::LINK, TOP, &[leak.as_bytes(), b"second\0"]).unwrap();
    assert!(outer.path().join("shared/second").is_symlink());

    // The host replaces a directory that the guest has looked up with a symlink.
    let home = find(share, TOP, "home").unwrap();
    fs::remove_dir_all(outer.path().join("shared/home")).unwrap();
    symlink("..", outer.path().join("shared/home")).unwrap();
    assert_eq!(find(share, home, "secret"), Err(Errno::NOENT));
    assert!(ask(share, opcode::UNLINK, home, &[b"secret\0"]).is_err());

    let after = fs::metadata(outer.path().join("secret")).unwrap();
    assert_eq!(
        (after.permissions(), after.modified().unwrap()),
        (before.permissions(), before.modified().unwrap())
    );
    assert_eq!(fs::read_to_string(outer.path().join("secret")).unwrap(), "outside");
}

#[test]
fn no_device_or_set_id_file_can_be_made() {
    let (outer, mut share) = share(false);
    let (share, path) = (&mut share, |name: &str| outer.path().join("shared").join(name));
    for device in [0o020_666_u32, 0o060_666] {
        assert_eq!(
            ask(share, opcode::MKNOD, TOP, &[[device, 0x103, 0, 0].as_bytes(), b"null\0"]),
            Err(Errno::PERM)
        );
    }
    let whiteout = fuse::RenameIn { directory: TOP, flags: 4, padding: 0 };
    assert_eq!(ask(share, opcode::RENAME2, TOP, &[whiteout.as_bytes(), b"file\0moved\0"]), Err(Errno::INVAL));
    ask(share, opcode::CREATE, TOP, &[[1_u32, 0o6755, 0, 0].as_bytes(), b"new\0"]).unwrap();
    assert_eq!(mode(path("new")), 0o755);

    let file = find(share, TOP, "file").unwrap();
    assert_eq!(ask(share, opcode::SETATTR, file, &[&chmod(0o4755)]), Err(Errno::PERM));
    let capability = ask(share, opcode::SETXATTR, file, &[&[0; 8], b"security.capability\0", &[0; 20]]);
    assert_eq!(capability, Err(Errno::OPNOTSUPP));
    fs::set_permissions(path("file"), fs::Permissions::from_mode(0o4755)).unwrap();
    assert_eq!(ask(share, opcode::LINK, TOP, &[file.as_bytes(), b"copy\0"]), Err(Errno::PERM));
    ask(share, opcode::WRITE, file, &[fuse::TransferIn::default().as_bytes(), b"x"]).unwrap();
    assert_eq!(mode(path("file")), 0o755);
}

#[test]
fn the_store_and_settings_cannot_be_seen_moved_or_planted() {
    let (_outer, mut share) = share(false);
    let share = &mut share;
    let home = find(share, TOP, "home").unwrap();
    assert_eq!(find(share, home, "store"), Err(Errno::NOENT));
    let listing = ask(
        share,
        opcode::READDIRPLUS,
        home,
        &[fuse::TransferIn { size: 4096, ..Default::default() }.as_bytes()],
    );
    assert!(!bstr::ByteSlice::contains_str(&listing.unwrap()[..], "store"));
    assert_eq!(ask(share, opcode::RENAME, TOP, &[TOP.as_bytes(), b"home\0other\0"]), Err(Errno::PERM));
    assert_eq!(ask(share, opcode::SYMLINK, TOP, &[b"config\0home\0"]), Err(Errno::PERM));
    let directory = [0o755_u32, 0];
    ask(share, opcode::MKDIR, TOP, &[directory.as_bytes(), b"config\0"]).unwrap();
    let config = find(share, TOP, "config").unwrap();
    assert_eq!(ask(share, opcode::MKDIR, config, &[directory.as_bytes(), b"belay\0"]), Err(Errno::PERM));
}

proptest! {
    #[test]
    fn nothing_changes_a_read_only_mount_or_what_lies_outside_a_writable_one(
        is_read_only: bool,
        requests in prop::collection::vec(
            (1..48_u32, 1..6_u64, prop::collection::vec(0..6_u8, 0..12), prop::sample::select(&["file", "leak", "up", "secret", ".."][..])),
            0..60,
        ),
    ) {
        let (outer, mut share) = share(is_read_only);
        let watched = if is_read_only { &["secret", "", "shared", "shared/file"][..] } else { &["secret", ""] };
        let state = || watched.iter().map(|name| {
            let found = fs::metadata(outer.path().join(name)).unwrap();
            (found.len(), found.modified().unwrap(), found.permissions())
        }).collect::<Vec<_>>();
        let before = state();
        for name in ["file", "leak", "up"] {
            find(&mut share, TOP, name).unwrap();
        }
        for (opcode, node, words, name) in requests {
            let words: Vec<u64> = words.into_iter().map(u64::from).collect();
            let _ = ask(&mut share, opcode, node, &[words.as_bytes(), name.as_bytes(), b"\0", name.as_bytes(), b"\0"]);
        }
        prop_assert_eq!(state(), before);
    }
}
