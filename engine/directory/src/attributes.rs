//! A file's owner, mode and extended attributes: which of them are saved, and how they are set again.

use std::io;
use std::os::fd::AsFd;

use belay_base::sys::files::{self, mode_from, permissions_of};
use belay_tree::snapshot::{ACL, CAPABILITIES, Meta, grants_rights};
use bstr::BString;
use rustix::fs::{
    Gid, Uid, {self as sys},
};
use rustix::io::Errno;

/// In an ACL, the tag of the entry for the file's owning group.
const OWN_GROUP: [u8; 2] = [4, 0];

/// Whether checkpoints save the extended attribute `name`. Labels such as SELinux's are left to the system's policy.
pub(crate) fn is_saved(name: &[u8]) -> bool {
    // overlayfs keeps these for itself, and they mean nothing for another inode.
    let is_overlays =
        [&b"user.overlay.origin"[..], b"user.overlay.impure", b"user.overlay.uuid"].contains(&name);
    (name.starts_with(b"user.") && !is_overlays) || grants_rights(name)
}

/// Reads those extended attributes of `file` that checkpoints save, sorted by name.
pub fn read(file: impl AsFd) -> io::Result<Vec<(BString, BString)>> {
    let mut all = files::attributes(file.as_fd(), is_saved)?;
    all.sort();
    Ok(all)
}

/// Sets the owner, extended attributes and mode where they differ from `meta`, but not the time. If the system refuses
/// to set some of the attributes, returns which it refused, worded for a message.
pub(crate) fn write(file: impl AsFd, meta: &Meta) -> io::Result<Option<&'static str>> {
    let stat = sys::fstat(&file)?;
    if (stat.st_uid, stat.st_gid) != (meta.uid, meta.gid) {
        // Set the owner first, because that clears the set-id bits and the capabilities.
        let (user, group) = owner(meta);
        if_permitted(sys::fchown(&file, user, group))?;
    }
    let (present, mut mode, mut refused) = (read(&file)?, meta.mode, None);
    if present != meta.xattrs {
        // Setting extended attributes needs a writable file. The group gets no access until the ACL is complete.
        sys::fchmod(&file, mode_from(permissions_of(&stat) & meta.mode & 0o707 | 0o600))?;
        for (name, _) in present.iter().filter(|own| !meta.xattrs.contains(own)) {
            match files::set_attribute(file.as_fd(), name, None) {
                // A user who may not remove capabilities can still clear them with a `chown` that changes nothing.
                Err(Errno::PERM) if name == CAPABILITIES => sys::fchown(&file, None, None),
                removed => removed,
            }?;
        }
        // Setting the ACL also sets the mode, which may forbid writing. The reverse order sets
        // `user.` attributes first.
        for (name, value) in meta.xattrs.iter().rev().filter(|own| !present.contains(own)) {
            match files::set_attribute(file.as_fd(), name, Some(value)) {
                Err(Errno::PERM | Errno::OPNOTSUPP | Errno::INVAL) if grants_rights(name) => {
                    mode = if name == ACL { mode_without(value, mode) } else { mode };
                    refused = Some(if name == CAPABILITIES { "capabilities" } else { "access list" });
                }
                // They may come from another filesystem, or another system.
                Err(Errno::OPNOTSUPP | Errno::TOOBIG | Errno::RANGE) => {
                    refused = refused.or(Some("extended attributes"))
                }
                set => set?,
            }
        }
    }
    if permissions_of(&sys::fstat(&file)?) != mode {
        sys::fchmod(&file, mode_from(mode))?;
    }
    Ok(refused)
}

/// The mode to use when `acl` cannot be set. With an ACL, the group bits of a mode are the most that any entry grants.
/// Without the ACL, the group must get only what its own entry granted.
fn mode_without(acl: &[u8], mode: u32) -> u32 {
    let entries = acl.get(4..).unwrap_or_default().as_chunks::<8>().0;
    let rights = entries.iter().find(|entry| entry[..2] == OWN_GROUP).map_or(0, |entry| u32::from(entry[2]));
    mode & (!0o070 | (rights & 7) << 3)
}

pub(crate) fn owner(meta: &Meta) -> (Option<Uid>, Option<Gid>) {
    (rustix::process::geteuid().is_root().then(|| Uid::from_raw(meta.uid)), Some(Gid::from_raw(meta.gid)))
}

/// Ignores a refused change of owner. Root can set any owner, but other users can only choose among their own groups.
pub(crate) fn if_permitted(outcome: Result<(), Errno>) -> io::Result<()> {
    match outcome {
        Ok(()) | Err(Errno::PERM | Errno::INVAL) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn where_an_access_list_cannot_be_set_its_mask_does_not_become_the_groups_right() {
        let entries: [(u8, u8); 5] = [(1, 6), (2, 6), (4, 4), (0x10, 6), (0x20, 0)];
        let acl =
            [&[2, 0, 0, 0], entries.map(|(tag, rights)| [tag, 0, rights, 0, 0, 0, 0, 0]).as_flattened()]
                .concat();
        assert_eq!(mode_without(&acl, 0o660), 0o640);
    }
}
