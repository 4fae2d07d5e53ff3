//! Limits QEMU to its own files and sockets, because a guest or the device state in an archive may take QEMU over.
//!
//! Everything that a machine uses is passed to QEMU as a file descriptor. So Landlock lets QEMU read only programs,
//! libraries and firmware, and a seccomp filter keeps it from creating sockets. Both apply before QEMU starts.

use std::io;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules,
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};

/// The Landlock version to ask for. Features that the kernel lacks are skipped.
const VERSION: ABI = ABI::V6;
/// Where distributions keep programs and libraries, and what QEMU reads about the processor.
const SYSTEM: [&str; 11] = [
    "/usr",
    "/bin",
    "/lib",
    "/lib64",
    "/nix/store",
    "/gnu/store",
    "/etc/ld.so.cache",
    "/proc/cpuinfo",
    "/sys/devices/system",
    "/sys/kernel/mm",
    "/dev/urandom",
];
const DEVICES: [&str; 2] = ["/dev/kvm", "/dev/null"];
const REFUSED_CALLS: [i64; 6] = [
    libc::SYS_socket,
    libc::SYS_connect,
    libc::SYS_io_uring_setup,
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
];

pub(super) struct Confinement {
    /// The Landlock ruleset, or `None` if the kernel has no Landlock.
    rules: Option<OwnedFd>,
    filter: BpfProgram,
}

impl Confinement {
    pub(super) fn for_program(program: &Path) -> io::Result<Self> {
        let is_packaged = program.canonicalize()?.starts_with("/usr/bin");
        Self::reading(&if is_packaged { Vec::new() } else { files_of(program)? })
    }

    /// Builds a confinement that allows reading and running the paths in `own`, as well as the system's programs.
    fn reading(own: &[PathBuf]) -> io::Result<Self> {
        let readable = SYSTEM.iter().map(Path::new).chain(own.iter().map(PathBuf::as_path));
        let rules = || {
            Ruleset::default()
                .handle_access(AccessFs::from_all(VERSION))?
                .handle_access(AccessNet::from_all(VERSION))?
                .scope(Scope::from_all(VERSION))?
                .create()?
                .add_rules(path_beneath_rules(readable, AccessFs::from_read(VERSION)))?
                .add_rules(path_beneath_rules(DEVICES, AccessFs::from_file(VERSION)))
        };
        let refusal = SeccompAction::Errno(libc::EPERM as u32);
        let filter = REFUSED_CALLS.into_iter().map(|call| (call, Vec::new())).collect();
        let filter = SeccompFilter::new(filter, SeccompAction::Allow, refusal, TargetArch::x86_64);
        Ok(Self {
            rules: rules().map_err(io::Error::other)?.into(),
            filter: filter.and_then(TryInto::try_into).map_err(io::Error::other)?,
        })
    }

    /// Confines the calling thread and its children. This allocates nothing, so it is safe between fork and exec.
    pub(super) fn enter(&self) -> io::Result<()> {
        seccompiler::apply_filter(&self.filter).map_err(|_| io::Error::last_os_error())?;
        let Some(rules) = &self.rules else { return Ok(()) };
        // SAFETY: the call takes a descriptor that is open, and no pointer.
        match unsafe { libc::syscall(libc::SYS_landlock_restrict_self, rules.as_raw_fd(), 0) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Whether this kernel has Landlock, which keeps QEMU from accessing the user's files.
pub fn has_landlock() -> bool {
    Confinement::reading(&[]).is_ok_and(|own| own.rules.is_some())
}

/// Finds the program, libraries and firmware of a QEMU that was not installed from a package. `program` may be a script
/// that starts another program, so it is run without a guest to see which files it uses.
fn files_of(program: &Path) -> io::Result<Vec<PathBuf>> {
    let command = |arguments: &[&str]| {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().stderr(Stdio::null());
        command
    };
    let firmware = command(&["-L", "help"]).output()?.stdout;
    let mut files = Vec::from_iter(String::from_utf8_lossy(&firmware).lines().map(PathBuf::from));
    let idle = ["-nodefaults", "-display", "none", "-machine", "none", "-accel", "tcg", "-qmp", "stdio"];
    let mut child = command(&idle).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    // QEMU prints its greeting once it has loaded its modules.
    let greeted = child.stdout.as_mut().map(|output| BufReader::new(output).skip_until(b'\n'));
    let mut maps = String::new();
    let mut pending = vec![child.id().to_string()];
    while let Some(pid) = pending.pop() {
        let read = |file: String| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        maps += &read("maps".to_owned());
        pending.extend(read(format!("task/{pid}/children")).split_whitespace().map(str::to_owned));
    }
    if let Some(mut input) = child.stdin.take() {
        // Ignore errors: a QEMU that failed to start reads no input, and is reaped below.
        let _ = io::Write::write_all(&mut input, br#"{"execute":"qmp_capabilities"}{"execute":"quit"}"#);
    }
    child.wait().and(greeted.transpose())?;
    for file in maps.lines().filter_map(|line| line.find('/').map(|start| Path::new(&line[start..]))) {
        let is_library = file.to_string_lossy().contains(".so");
        files.push(file.parent().filter(|_| is_library).unwrap_or(file).to_owned());
    }
    files.push(program.to_owned());
    files.sort();
    files.dedup();
    Ok(files)
}

#[test]
fn a_confined_program_reads_its_own_files_and_reaches_no_other_file_or_socket() {
    use std::os::unix::net::{UnixListener, UnixStream};
    let directory = tempfile::tempdir().unwrap();
    let [own, other, socket] = ["own", "other", "socket"].map(|name| directory.path().join(name));
    [&own, &other].into_iter().for_each(|path| std::fs::write(path, "text").unwrap());
    let _listener = UnixListener::bind(&socket).unwrap();
    let confinement = Confinement::reading(std::slice::from_ref(&own)).unwrap();
    let attempts = move || {
        confinement.enter().unwrap();
        [
            std::fs::read(&own).is_ok(),
            std::fs::write(&own, "").is_ok(),
            std::fs::read(&other).is_ok(),
            UnixStream::connect(&socket).is_ok(),
        ]
    };
    assert_eq!(std::thread::spawn(attempts).join().unwrap(), [true, false, false, false]);
}
