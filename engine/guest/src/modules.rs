//! Loads the modules that the kernel asks for. It calls this program, since an image need not have `modprobe`.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use rustix::io::Errno;

pub(crate) const PROGRAM: &str = "/proc/1/exe";
/// `MODULE_INIT_COMPRESSED_FILE`: the kernel unpacks it.
const COMPRESSED: i32 = 4;

/// `wanted` is a module's name or one of its aliases.
pub(crate) fn load(wanted: &str) -> io::Result<()> {
    let directory = PathBuf::from("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy());
    let aliases = fs::read_to_string(directory.join("modules.alias"))?;
    let named = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.rsplit_once(' '));
    let mut names: Vec<String> =
        named.filter(|(pattern, _)| matches(pattern, wanted)).map(|(_, name)| plain(name)).collect();
    names.push(plain(wanted));

    let mut outcome = Err(io::ErrorKind::NotFound.into());
    // Each line has a module, then all that it needs, the most basic last.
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

/// A module's name from its path, spelled in one of the two ways that mean the same.
fn plain(path: &str) -> String {
    path.rsplit('/').next().and_then(|file| file.split(".ko").next()).unwrap_or(path).replace('-', "_")
}

fn matches(pattern: &str, alias: &str) -> bool {
    let (Ok(pattern), Ok(alias)) = (CString::new(pattern), CString::new(alias)) else { return false };
    // SAFETY: both are C strings that outlive the call.
    unsafe { libc::fnmatch(pattern.as_ptr(), alias.as_ptr(), 0) == 0 }
}
