//! A Debian root filesystem archive, made by mmdebstrap.

use std::collections::BTreeSet;
use std::fs::{File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_history::sandbox::Engine;
use rustix::process::{Pid, Signal, kill_process};

use crate::tools;
use crate::tools::can_build_images;

pub(crate) const SUITE: &str = "trixie";
/// Debian's public keys for [`SUITE`], its updates and its security archive. Other distributions may lack them.
pub const KEYS: &[u8] = include_bytes!("debian-13.gpg");
const NAME: &str = "debian-13";
const BASE_PACKAGES: [&str; 9] =
    ["bash", "coreutils", "procps", "kmod", "mount", "git", "curl", "python3", "ca-certificates"];

/// These are installed too. An image that an earlier version built lacks them, so asking for one names another image.
const PYTHON_TOOLS: [&str; 2] = ["python3-pip", "python3-venv"];

/// A script that runs inside the new root. It unpacks the kernel instead of installing it, which avoids installing the
/// boot loader's tools. It also deletes the host's name and resolver settings, which mmdebstrap copies in.
const FINISH: &str = r#"set -e
cd /tmp
kernel=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/^ *Depends: \(linux-image-.*\)/\1/p')
apt-get -qq download "$kernel"
dpkg-deb --fsys-tarfile "$kernel"_*.deb | tar -x -C / --keep-directory-symlink ./boot ./usr/lib/modules
rm "$kernel"_*.deb /etc/hostname /etc/resolv.conf
depmod "$(ls /usr/lib/modules)""#;

/// dpkg options that skip documentation and locales, which nobody reads in a sandbox and which are a third of the
/// files. Licences are kept.
const SLIM: &str = "path-exclude=/usr/share/man/*
path-include=/usr/share/man/man[1-9]
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright";

/// The stages of a build: the start of mmdebstrap's message, the progress in percent, and the label to show.
const STAGES: [(&str, u64, &str); 6] = [
    ("I: running apt-get update", 2, "fetching Debian's package lists"),
    ("I: downloading", 10, "downloading Debian"),
    ("I: extracting", 20, "installing Debian"),
    ("I: installing essential", 30, "installing Debian"),
    ("I: installing remaining", 50, "installing packages"),
    ("I: running --customize-hook", 85, "fetching the kernel"),
];

/// The name of the Debian image with these extra packages. The same set of packages always gives the same name.
pub(crate) fn image_name(packages: &[String]) -> Result<String> {
    let is_name = |name: &&String| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '+' | '-' | '.'))
    };
    if let Some(bad) = packages.iter().find(|name| !is_name(name)) {
        return Err(Error::usage(format!("{bad:?} is not the name of a Debian package"))
            .with_flag_hint("give --package once for each", "name one package at a time"));
    }
    let extra: BTreeSet<&str> =
        packages.iter().map(String::as_str).filter(|name| !BASE_PACKAGES.contains(name)).collect();
    Ok(if extra.is_empty() { NAME.to_owned() } else { format!("{NAME}+{}", Vec::from_iter(extra).join(",")) })
}

/// The inverse of [`image_name`].
pub(crate) fn packages_in(name: &str) -> Option<Vec<String>> {
    match name.strip_prefix(NAME)? {
        "" => Some(Vec::new()),
        more => Some(more.strip_prefix('+')?.split(',').map(str::to_owned).collect()),
    }
}

pub(crate) fn bootstrap(engine: &Engine, packages: &[String]) -> Result<File> {
    let tar = engine.store.scratch_file()?;
    let mut command = command(engine)?;
    engine.reporter.notice("building a Debian image, once; this takes a minute or two");
    let include: Vec<&str> =
        BASE_PACKAGES.into_iter().chain(PYTHON_TOOLS).chain(packages.iter().map(String::as_str)).collect();
    let keys = key_file(KEYS).doing("write Debian's keys")?;
    command
        .arg(format!("--keyring={}", keys.path().display()))
        .args(["--variant=apt", "--format=tar", "--architectures=amd64"])
        .arg(format!("--include={}", include.join(",")))
        .args(SLIM.lines().map(|option| format!("--dpkgopt={option}")))
        .arg(format!("--customize-hook=chroot \"$1\" sh -c '{}'", FINISH.replace('\'', r"'\''")))
        .args([SUITE, "-"])
        .current_dir("/");
    let output = tar.try_clone().doing("share a file")?;
    let mut child = command
        .stdin(Stdio::null())
        .stdout(output)
        .stderr(Stdio::piped())
        .spawn()
        .doing("start mmdebstrap")?;
    let messages = BufReader::new(child.stderr.take().expect("standard error is piped"));
    let (sender, lines) = channel();
    std::thread::spawn(move || {
        messages.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
    });

    let (mut stage, mut problem) = (STAGES[0], None);
    loop {
        if let Err(cancelled) = engine.reporter.step(stage.2, stage.1, Some(100)) {
            // mmdebstrap cleans up after itself on SIGTERM. Ignore errors, because it may have ended already.
            let _ = kill_process(Pid::from_child(&child), Signal::TERM);
            let _ = child.wait();
            return Err(cancelled);
        }
        match lines.recv_timeout(Duration::from_millis(100)) {
            Ok(line) => {
                let line = String::from_utf8_lossy(&line);
                stage = STAGES.into_iter().find(|(start, ..)| line.starts_with(start)).unwrap_or(stage);
                problem = problem.or(line.strip_prefix("E: ").map(str::to_owned));
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    let status = child.wait().doing("wait for mmdebstrap")?;
    if status.success() {
        return Ok(tar);
    }
    Err(Error::machine(format!(
        "the image did not build: {}",
        problem.unwrap_or_else(|| format!("mmdebstrap ended with {status}"))
    ))
    .with_hint("check the package names, and that Debian's mirror can be reached from here"))
}

/// Writes `keys` to a file in `/tmp`, where the other users that apt runs as can read it.
pub(crate) fn key_file(keys: &[u8]) -> std::io::Result<tempfile::NamedTempFile> {
    let mut file = tempfile::Builder::new().prefix("belay-").suffix(".gpg").tempfile_in("/tmp")?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(keys).map(|()| file)
}

fn command(engine: &Engine) -> Result<Command> {
    let host = engine.host();
    let hint = "`belay setup` installs it where there is apt, and elsewhere fetches a ready image";
    let program = tools::MMDEBSTRAP.find(host).map_err(|error| error.with_hint(hint))?;
    if can_build_images(host) {
        return Ok(Command::new(program));
    }
    if !host.may_sudo {
        return Err(Error::new(
            ErrorKind::MissingTool,
            "building an image needs root, or user namespaces with subordinate ids",
        )
        .with_hint("`belay setup` builds it through sudo; give it the same packages"));
    }
    let mut sudo = Command::new(tools::SUDO.find(host)?);
    sudo.arg("--preserve-env=http_proxy,https_proxy,no_proxy").arg(program);
    Ok(sudo)
}
