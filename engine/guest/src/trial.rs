//! Keeps programs that an evaluated agent leaves running away from the verifier's tests and reward.
//!
//! Those programs must keep running, since the task may be to start a server. So the verifier's directories exist only
//! in its own mount namespace, and the agent loses `CAP_SYS_PTRACE`, the right to access other processes.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use belay_wire::trial::{DISTURBED, LOGS, NO_REWARD, REPORT, TESTS, VERIFIER_USER};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Gid, Uid};
use rustix::thread::{
    CapabilitySet, CapabilitySets, UnshareFlags, configure_capability_in_ambient_set,
    remove_capability_from_bounding_set, set_capabilities, set_keep_capabilities, set_thread_gid,
    set_thread_groups, set_thread_uid, unshare_unsafe,
};

use crate::unpack::{remove, unpack};

const MAX_REWARD: u64 = 4 << 10;

fn command() -> Command {
    let mut words = std::env::args_os().skip(2);
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

pub(crate) fn run_agent() -> ExitCode {
    // This fails for a user other than root, who does not have the capability anyway.
    let _ = remove_capability_from_bounding_set(CapabilitySet::SYS_PTRACE);
    let mut command = command();
    let error = command.exec();
    eprintln!("belay: {}: {error}", command.get_program().display());
    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into()
}

pub(crate) fn run_verifier() -> io::Result<ExitCode> {
    // SAFETY: only the mount namespace is unshared, not the table of file descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let (tests, logs) = (Private::new(TESTS)?, Private::new(LOGS)?);
    unpack(io::stdin(), path_of(&tests.own).as_os_str().as_encoded_bytes())?;
    fs::set_permissions(path_of(&tests.own).join("test.sh"), fs::Permissions::from_mode(0o755))?;
    let status = as_verifier_user(command()).stdin(Stdio::null()).status()?;
    let reward = ["reward.json", "reward.txt"].into_iter().find_map(|name| {
        let mut bytes = Vec::new();
        File::open(path_of(&logs.own).join(name)).ok()?.take(MAX_REWARD).read_to_end(&mut bytes).ok()?;
        Some(hex::encode(bytes))
    });
    let is_disturbed = !tests.is_in_place() || !logs.is_in_place();
    println!("{REPORT}{}", if is_disturbed { DISTURBED } else { reward.as_deref().unwrap_or(NO_REWARD) });
    // Copy both directories to the disk. The copies serve only for inspecting a machine that is kept afterwards.
    [tests, logs]
        .iter()
        .for_each(|directory| _ = copy(&path_of(&directory.own), &path_of(&directory.covered)));
    Ok((status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8).into())
}

/// The verifier keeps one harmless capability. A program of the same user that lacks it cannot look into the verifier.
fn as_verifier_user(mut command: Command) -> Command {
    const MARK: CapabilitySet = CapabilitySet::WAKE_ALARM;
    let ids: Vec<u32> = std::env::var(VERIFIER_USER)
        .unwrap_or_default()
        .split(',')
        .filter_map(|id| id.parse().ok())
        .collect();
    command.env_remove(VERIFIER_USER);
    let &[user @ (1..), group, ..] = &ids[..] else { return command };
    let others = Vec::from_iter(ids[2..].iter().map(|&id| Gid::from_raw(id)));
    let change = move || {
        set_keep_capabilities(true)?;
        set_thread_groups(&others)?;
        set_thread_gid(Gid::from_raw(group))?;
        set_thread_uid(Uid::from_raw(user))?;
        set_capabilities(None, CapabilitySets { effective: MARK, permitted: MARK, inheritable: MARK })?;
        Ok(configure_capability_in_ambient_set(MARK, true)?)
    };
    // SAFETY: `change` makes raw system calls only, which is safe between fork and exec.
    unsafe { command.pre_exec(change) };
    command
}

/// An empty tmpfs that is mounted over an empty directory on the disk.
struct Private {
    path: &'static str,
    own: File,
    covered: File,
}

impl Private {
    fn new(path: &'static str) -> io::Result<Self> {
        // A program that keeps writing there can make the removal fail. The mount hides its files anyway.
        let _ = remove(Path::new(path));
        fs::create_dir_all(path)?;
        let covered = File::open(path)?;
        mount("tmpfs", path, "tmpfs", MountFlags::empty(), None)?;
        Ok(Self { path, own: File::open(path)?, covered })
    }

    /// Whether the tmpfs is still mounted at `path`. Removing or renaming the directory from outside the namespace
    /// takes the mount away.
    fn is_in_place(&self) -> bool {
        let device = |found: io::Result<fs::Metadata>| found.map(|found| found.dev()).ok();
        let own = device(self.own.metadata());
        own == device(fs::metadata(self.path)) && own != device(self.covered.metadata())
    }
}

fn path_of(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}", directory.as_raw_fd()).into()
}

fn copy(source: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir_all(target)?;
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => copy(&entry.path(), &target.join(entry.file_name()))?,
            kind if kind.is_file() => _ = fs::copy(entry.path(), target.join(entry.file_name()))?,
            _ => {}
        }
    }
    Ok(())
}
