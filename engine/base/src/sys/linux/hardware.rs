//! What this host is made of, for bug reports.

use std::path::Path;

/// The processor's model name.
pub fn processor() -> Option<String> {
    field("/proc/cpuinfo", "model name")
}

/// The size of memory, with its unit.
pub fn memory() -> Option<String> {
    field("/proc/meminfo", "MemTotal")
}

/// The distribution's name and version.
pub fn distribution() -> Option<String> {
    field("/etc/os-release", "PRETTY_NAME")
}

/// The type of the filesystem that holds `path`, such as `ext4`.
pub fn filesystem_of(path: &Path) -> Option<String> {
    let (path, table) = (path.canonicalize().ok()?, std::fs::read_to_string("/proc/self/mounts").ok()?);
    let mounts = table.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        Some((fields.next()?.replace(r"\040", " "), fields.next()?))
    });
    mounts
        .filter(|(point, _)| path.starts_with(point))
        .max_by_key(|(point, _)| point.len())
        .map(|(_, kind)| kind.to_owned())
}

/// Reads the value on the first line of `file` that begins with `name`.
fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim_matches(['\t', ' ', ':', '=', '"']).to_owned())
}
