//! A file's owner, mode and extended attributes: which of them are saved, and how they are set again.

use std::io;
use std::os::fd::AsFd;

use belay_tree::snapshot::{ACL, CAPABILITIES, Meta, grants_rights};
use bstr::{BString, ByteSlice};
use rustix::fs::{
    Gid, Mode, Uid, XattrFlags, {self as sys},
};
use rustix::io::Errno;

/// The kernel's limit on a value, and on the list of names.
const MAX_BYTES: usize = 64 << 10;
/// In an ACL, the tag of the entry for the file's own group.
const OWN_GROUP: [u8; 2] = [4, 0];

/// Labels such as SELinux's are left to the system's own rules.
pub(crate) fn is_saved(name: &[u8]) -> bool {
    name.starts_with(b"user.") || grants_rights(name)
}

/// The extended attributes that are saved, sorted.
pub fn read(file: impl AsFd) -> io::Result<Vec<(BString, BString)>> {
    if matches!(sys::flistxattr_query(&file), Ok(0) | Err(Errno::OPNOTSUPP)) {
        return Ok(Vec::new());
    }
    let mut buffer = Vec::with_capacity(MAX_BYTES);
    sys::flistxattr(&file, rustix::buffer::spare_capacity(&mut buffer))?;
    let mut all = Vec::new();
    for name in buffer.clone().split_str("\0").filter(|name| is_saved(name)) {
        buffer.clear();
        sys::fgetxattr(&file, name, rustix::buffer::spare_capacity(&mut buffer))?;
        all.push((name.into(), buffer.as_slice().into()));
    }
    all.sort();
    Ok(all)
}

/// Sets what differs, but for the time. Returns the rights that the system would not grant, in words.
pub(crate) fn write(file: impl AsFd, meta: &Meta) -> io::Result<Option<&'static str>> {
    let stat = sys::fstat(&file)?;
    if (stat.st_uid, stat.st_gid) != (meta.uid, meta.gid) {
        // This comes first, since it clears the set-id bits and the capabilities.
        let (user, group) = owner(meta);
        if_permitted(sys::fchown(&file, user, group))?;
    }
    let (present, mut mode, mut refused) = (read(&file)?, meta.mode, None);
    if present != meta.xattrs {
        // Attributes can only be written to a file that can be. Until its ACL is complete, the group gets nothing.
        sys::fchmod(&file, Mode::from_raw_mode(stat.st_mode & meta.mode & 0o707 | 0o600))?;
        for (name, _) in present.iter().filter(|own| !meta.xattrs.contains(own)) {
            match sys::fremovexattr(&file, name.as_bytes()) {
                // Whoever may not remove capabilities may still clear them by setting the owner that there is.
                Err(Errno::PERM) if name == CAPABILITIES => sys::fchown(&file, None, None),
                removed => removed,
            }?;
        }
        // Setting the ACL sets the mode too, which may then forbid writing. So it comes after the user's attributes.
        for (name, value) in meta.xattrs.iter().rev().filter(|own| !present.contains(own)) {
            match sys::fsetxattr(&file, name.as_bytes(), value, XattrFlags::empty()) {
                Err(Errno::PERM | Errno::OPNOTSUPP | Errno::INVAL) if grants_rights(name) => {
                    mode = if name == ACL { mode_without(value, mode) } else { mode };
                    refused = Some(if name == CAPABILITIES { "capabilities" } else { "access list" });
                }
                set => set?,
            }
        }
    }
    if sys::fstat(&file)?.st_mode & 0o7777 != mode {
        sys::fchmod(&file, Mode::from_raw_mode(mode))?;
    }
    Ok(refused)
}

/// With an ACL, a mode's group bits are the most that any entry grants. Without it, the group gets only its own entry.
fn mode_without(acl: &[u8], mode: u32) -> u32 {
    let entries = acl.get(4..).unwrap_or_default().as_chunks::<8>().0;
    let rights = entries.iter().find(|entry| entry[..2] == OWN_GROUP).map_or(0, |entry| u32::from(entry[2]));
    mode & (!0o070 | (rights & 7) << 3)
}

pub(crate) fn owner(meta: &Meta) -> (Option<Uid>, Option<Gid>) {
    (rustix::process::geteuid().is_root().then(|| Uid::from_raw(meta.uid)), Some(Gid::from_raw(meta.gid)))
}

/// Owners are kept where the system allows it: for root, and for a user's own groups.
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
