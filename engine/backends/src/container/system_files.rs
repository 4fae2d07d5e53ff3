//! The parts of a container's layout that are the same for everyone: `/proc`, `/dev`, `/run`, and the names in `/etc`.

use std::path::Path;

use belay_wire::container::{MARKER, Source};
use belay_wire::inside::{BASHRC, BASHRC_TEXT, PROGRAM, ZSHENV_TEXT};

use super::layout::{Plan, bytes};
use super::mask::MaskEntry;
use super::variables::runtime_directory;

/// The directory of belay's own files. It is part of the mask, so no program can change them.
const OWN: &str = "/run/belay";
pub(super) const EMPTY_DIRECTORY: &str = "/run/belay/empty";

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

/// How the names of the GPUs' devices begin: for Mesa, NVIDIA, AMD's ROCm, accelerators, and WSL.
const GPU_DEVICES: [&str; 5] = ["dri", "nvidia", "kfd", "accel", "dxg"];

const SUDO: &str = "#!/bin/sh
echo \"${0##*/}: there is no root in a belay container, and the system's files are read-only. Install into the home \
directory, or use a machine: belay sandbox create NAME\" >&2
exit 1
";

fn new(kind: &str, options: &[(&str, &str)]) -> Source {
    Source::New(
        kind.to_owned(),
        options.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect(),
    )
}

impl Plan<'_> {
    pub(super) fn add_system_files(&mut self, hostname: &str) {
        self.mount_on_root("/proc", new("proc", &[]));
        // These files trust whoever has root's user id, even without privileges.
        let trusting =
            ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/acpi", "/proc/scsi"]
                .map(Path::new);
        for path in trusting.into_iter().filter(|path| rustix::process::geteuid().is_root() && path.exists())
        {
            self.mount(path, Source::ReadOnly(bytes(path)));
        }
        self.add_devices();
        self.add_run();
        self.mask.add_text("/etc/resolv.conf", format!("nameserver {}\n", belay_wire::NAME_SERVER), 0o644);
        // The host's own names would give addresses, and the network's rules go by name.
        self.mask.add_text("/etc/hosts", format!("127.0.0.1 localhost {hostname}\n::1 localhost\n"), 0o644);
        self.spec
            .host
            .files_below(Path::new("/etc"))
            .for_each(|(path, text)| self.mask.add_text(path, text, 0o644));
    }

    fn add_devices(&mut self) {
        let is_gpu = |name: &String| GPU_DEVICES.iter().any(|start| name.starts_with(start));
        let all = self
            .spec
            .host
            .has_gpu
            .then(|| Path::new("/dev").read_dir())
            .into_iter()
            .flatten()
            .flatten()
            .flatten();
        let gpus = all.filter_map(|entry| entry.file_name().into_string().ok()).filter(is_gpu);
        for path in
            DEVICES.map(str::to_owned).into_iter().chain(gpus).map(|name| Path::new("/dev").join(name))
        {
            self.mask.add(
                &path,
                if path.is_dir() {
                    MaskEntry::Directory(0o755)
                } else {
                    MaskEntry::File(Default::default(), 0o666)
                },
            );
            self.mount(&path, Source::Device(bytes(&path)));
        }
        self.mount_on_root("/dev/pts", new("devpts", &[("mode", "620"), ("ptmxmode", "666")]));
        self.mount_on_root("/dev/shm", new("tmpfs", &[("mode", "1777")]));
        let links = [
            ("ptmx", "pts/ptmx"),
            ("fd", "/proc/self/fd"),
            ("stdin", "fd/0"),
            ("stdout", "fd/1"),
            ("stderr", "fd/2"),
        ];
        links.into_iter().for_each(|(name, target)| {
            self.mask.add(Path::new("/dev").join(name), MaskEntry::Link(target.into()))
        });
    }

    fn add_run(&mut self) {
        self.mount_on_root("/run", new("tmpfs", &[("mode", "755")]));
        self.mask.add(PROGRAM, MaskEntry::File(belay_image::guest::GUEST.into(), 0o755));
        self.mask.add_text(BASHRC, BASHRC_TEXT, 0o644);
        self.mask.add_text(Path::new(BASHRC).with_file_name(".zshenv"), ZSHENV_TEXT, 0o644);
        ["sudo", "doas"]
            .into_iter()
            .for_each(|name| self.mask.add_text(Path::new(PROGRAM).with_file_name(name), SUDO, 0o755));
        self.mask.add_text(MARKER, "", 0o644);
        self.mask.add(EMPTY_DIRECTORY, MaskEntry::Directory(0o755));
        self.mount(Path::new(OWN), Source::ReadOnly(self.in_mask(Path::new(OWN))));
        // Servers expect their directories, such as `/run/postgresql`.
        let expected = Path::new("/run").read_dir().into_iter().flatten().flatten();
        let expected = expected
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| entry.path());
        self.directories.extend(expected.chain([runtime_directory().into()]).map(|path| bytes(&path)));
    }

    fn mount_on_root(&mut self, at: &str, source: Source) {
        self.mask.add(at, MaskEntry::Directory(0o755));
        self.mount(Path::new(at), source);
    }
}
