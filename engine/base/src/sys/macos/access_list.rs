//! A file's access list, as the text that the C library makes of it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};

use bstr::ByteSlice;
use rustix::io::{Errno, Result};

/// `ACL_TYPE_EXTENDED`, the only type that macOS has.
const EXTENDED: c_int = 0x100;

unsafe extern "C" {
    fn acl_get_fd_np(descriptor: c_int, kind: c_int) -> *mut c_void;
    fn acl_set_fd_np(descriptor: c_int, list: *mut c_void, kind: c_int) -> c_int;
    fn acl_to_text(list: *mut c_void, length: *mut isize) -> *mut c_char;
    fn acl_from_text(text: *const c_char) -> *mut c_void;
    fn acl_init(count: c_int) -> *mut c_void;
    fn acl_free(object: *mut c_void) -> c_int;
}

/// `None` if the file has no list, or one without entries.
pub(super) fn read(file: BorrowedFd) -> Option<Vec<u8>> {
    // SAFETY: each pointer is checked for null, is used while it is allocated, and is freed once.
    let text = unsafe {
        let list = Some(acl_get_fd_np(file.as_raw_fd(), EXTENDED)).filter(|own| !own.is_null())?;
        let text = acl_to_text(list, std::ptr::null_mut());
        acl_free(list);
        let bytes = (!text.is_null()).then(|| CStr::from_ptr(text).to_bytes().to_vec())?;
        acl_free(text.cast());
        bytes
    };
    // The first line is a header.
    text.trim_ascii().contains(&b'\n').then_some(text)
}

/// An entry ends like `:deny,inherited:write,delete`.
fn forbids_moving(entry: &[u8]) -> bool {
    let mut fields = entry.rsplit_str(":");
    let mut next_has =
        |word: &[u8]| fields.next().is_some_and(|field| field.split_str(",").any(|own| own == word));
    next_has(b"delete") && next_has(b"deny")
}

/// Sets the list, or empties it. One that would keep a new file from being moved into its place is refused.
pub(super) fn write(file: BorrowedFd, text: Option<&[u8]>) -> Result<()> {
    if text.is_some_and(|text| text.lines().any(forbids_moving)) {
        return Err(Errno::OPNOTSUPP);
    }
    let text = text.map(CString::new).transpose().map_err(|_| Errno::OPNOTSUPP)?;
    // SAFETY: the text is a C string. The list is checked for null, and is freed once.
    let outcome = unsafe {
        let list = text.as_ref().map_or_else(|| acl_init(0), |text| acl_from_text(text.as_ptr()));
        if list.is_null() {
            return Err(Errno::OPNOTSUPP);
        }
        let outcome = acl_set_fd_np(file.as_raw_fd(), list, EXTENDED);
        acl_free(list);
        outcome
    };
    if outcome == 0 { Ok(()) } else { Err(Errno::OPNOTSUPP) }
}
