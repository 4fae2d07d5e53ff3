//! Loads kernel modules on request. The kernel runs the guest agent for this, since an image may lack `modprobe`.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use rustix::io::Errno;

pub(crate) const PROGRAM: &str = "/proc/1/exe";
/// The flag `MODULE_INIT_COMPRESSED_FILE`, which makes the kernel decompress the module.
const COMPRESSED: i32 = 4;

/// Loads a module and its dependencies. `wanted` is the module's name or one of its aliases.
pub(crate) fn load(wanted: &str) -> io::Result<()> {
    let directory = PathBuf::from("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy());
    let aliases = fs::read_to_string(directory.join("modules.alias"))?;
    let named = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.rsplit_once(' '));
    let mut names: Vec<String> =
        named.filter(|(pattern, _)| matches(pattern, wanted)).map(|(_, name)| plain(name)).collect();
    names.push(plain(wanted));

    let mut outcome = Err(io::ErrorKind::NotFound.into());
    // Each line lists a module and then its dependencies, with the one to load first at the end.
    for line in fs::read_to_string(directory.join("modules.dep"))?.lines() {
        if line.split_once(':').is_some_and(|(path, _)| names.contains(&plain(path))) {
            let loaded = line.split([':', ' ']).filter(|path| !path.is_empty()).rev().try_for_each(|path| {
                let flags = if path.ends_with(".ko") { 0 } else { COMPRESSED };
                match rustix::system::finit_module(File::open(directory.join(path))?, c"", flags) {
                    Ok(()) | Err(Errno::EXIST) => Ok(()),
                    Err(error) => Err(io::Error::from(error)),
                }
            });
            outcome = outcome.or(loaded);
        }
    }
    outcome
}

/// Returns a module's name from its path. `-` and `_` are equivalent in module names, so this always uses `_`.
fn plain(path: &str) -> String {
    path.rsplit('/').next().and_then(|file| file.split(".ko").next()).unwrap_or(path).replace('-', "_")
}

fn matches(pattern: &str, alias: &str) -> bool {
    let (Ok(pattern), Ok(alias)) = (CString::new(pattern), CString::new(alias)) else { return false };
    // SAFETY: both are C strings that outlive the call.
    unsafe { libc::fnmatch(pattern.as_ptr(), alias.as_ptr(), 0) == 0 }
}
