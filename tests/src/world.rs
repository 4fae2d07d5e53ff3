//! The scratch environment that a test runs belay in, and helpers for running processes.
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

/// The uid of `nobody`, for tests that must not run as root.
const UNPRIVILEGED: u32 = 65_534;
/// What package clients need to reach their registries from this host.
const NETWORK_SETTINGS: [&str; 6] =
    ["http_proxy", "https_proxy", "no_proxy", "SSL_CERT_FILE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"];

pub(crate) const SEARCH_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";

const REDIS_IMAGE: &str = "debian-13+redis-server";
const TOOLS_IMAGE: &str =
    "debian-13+busybox-static,gcc,libc6-dev,make,npm,postgresql,python3-pip,runc,sqlite3";
/// Sets up the new namespaces. Every address 192.0.2.x is local, and the only name server is one that a test starts.
const ISOLATE: &str = "ip link set lo up; ip address add 192.0.2.1/24 dev lo
    echo 'nameserver 127.0.0.1' > resolv.conf; mount --bind resolv.conf /etc/resolv.conf
    echo 'hosts: files dns' > nsswitch.conf; mount --bind nsswitch.conf /etc/nsswitch.conf
    echo ready; exec cat";

/// Gives the new mount namespace a tunnel device that anyone may use, as distributions do.
const OPEN_TUNNEL: &str = "mkdir devices; mount -t tmpfs none devices; mknod -m 666 devices/tun c 10 200; mount --bind devices/tun /dev/net/tun";

/// A scratch home, store and project, and an empty environment to run belay in.
pub struct World {
    directory: tempfile::TempDir,
    program: PathBuf,
    user: Option<u32>,
    /// A process that keeps the namespaces for commands alive, until its input is closed.
    namespaces: Option<Child>,
    settings: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub bytes: Vec<u8>,
    pub stdout: String,
    pub stderr: String,
}

/// The directory of the cargo profile that this program was built in.
pub(crate) fn target_directory() -> PathBuf {
    let directory = std::env::current_exe().unwrap().parent().unwrap().to_owned();
    if directory.ends_with("deps") { directory.parent().unwrap().to_owned() } else { directory }
}

impl Default for World {
    fn default() -> Self {
        Self::new()
    }
}

impl World {
    /// Creates a world that runs `BELAY_BIN` if that is set, and otherwise the belay beside the current executable.
    pub fn new() -> Self {
        let program =
            std::env::var_os("BELAY_BIN").map_or_else(|| target_directory().join("belay"), PathBuf::from);
        assert!(program.exists(), "{} is not built; tests/run builds it", program.display());
        let world = Self {
            directory: tempfile::Builder::new().prefix("belay").tempdir().unwrap(),
            program,
            user: None,
            namespaces: None,
            settings: NETWORK_SETTINGS
                .iter()
                .chain(&["BELAY_DRIVER"])
                .filter_map(|&name| Some((name.to_owned(), std::env::var(name).ok()?)))
                .collect(),
        };
        for part in ["project", "tmp"] {
            fs::create_dir(world.path(part)).unwrap();
        }
        world
    }

    /// Creates a world whose default image has Redis.
    pub fn with_image() -> Self {
        Self::having(REDIS_IMAGE, "test-image")
    }

    /// Creates a world whose default image has compilers, package managers, PostgreSQL and runc.
    pub fn with_tools() -> Self {
        Self::having(TOOLS_IMAGE, "test-image-tools")
    }

    /// Creates a world with `image` as its default. The image is built once, kept in `directory` beside the binary, and
    /// linked into each store.
    fn having(image: &str, directory: &str) -> Self {
        let (world, kept) = (Self::new(), target_directory().join(directory));
        let lock = File::create(kept.with_extension("lock")).unwrap();
        lock.lock().unwrap();
        Outcome::of(world.belay(["setup", "-y", "--image", image]).env("BELAY_HOME", &kept))
            .succeeded("setup");
        fs::create_dir_all(world.store().join("packs")).unwrap();
        fs::copy(kept.join("catalog.db"), world.store().join("catalog.db")).unwrap();
        for pack in fs::read_dir(kept.join("packs")).unwrap().map(Result::unwrap) {
            let link = world.store().join("packs").join(pack.file_name());
            fs::hard_link(pack.path(), &link).or_else(|_| fs::copy(pack.path(), &link).map(drop)).unwrap();
        }
        world
    }

    /// Makes all later commands run without root, even if root runs the tests.
    #[must_use]
    pub fn unprivileged(mut self) -> Self {
        if rustix::process::geteuid().is_root() {
            // `nobody` may be unable to read the checkout, so copy the binary. Use `cp`: if this process opened the
            // copy for writing, another test's child could inherit the descriptor, and the copy could not be run.
            assert_eq!(Outcome::of(Command::new("cp").arg(&self.program).arg(self.path("belay"))).code, 0);
            self.program = self.path("belay");
            let owner = UNPRIVILEGED.to_string();
            // The packs are links to the shared image, and need only be readable.
            let chown =
                ["!", "-name", "*.pack", "-exec", "chown", "-h", &format!("{owner}:{owner}"), "{}", "+"];
            assert_eq!(Outcome::of(Command::new("find").arg(self.path("")).args(chown)).code, 0);
            self.user = Some(UNPRIVILEGED);
        }
        self
    }

    /// Makes all later commands run in a separate network namespace, with no route out.
    #[must_use]
    pub fn isolated(mut self) -> Self {
        let mut holder = self.command("unshare");
        holder.args(["--map-root-user"].into_iter().filter(|_| !rustix::process::geteuid().is_root()));
        holder.args(["--net", "--mount", "sh", "-ec", ISOLATE]).current_dir(self.path("tmp"));
        self.namespaces = Some(started(holder.stdin(Stdio::piped())));
        self.settings.retain(|(name, _)| !NETWORK_SETTINGS.contains(&name.as_str()));
        self
    }

    /// Creates another world, with a home and a store of its own, in this one's network.
    pub fn neighbour(&self) -> Self {
        let mut other = Self::new();
        other.namespaces =
            Some(started(self.command("sh").args(["-c", "echo ready; exec cat"]).stdin(Stdio::piped())));
        other.settings.clone_from(&self.settings);
        other
    }

    /// Creates a world for containers: without root, in a network with no route out, and with the home in `home`.
    ///
    /// Root first runs the shell script `mounts` there, in the world's own mount namespace. If the tests do not run as
    /// root, they are root in a user namespace.
    pub fn for_containers(mounts: &str) -> Self {
        let mut world = Self::new();
        world.write("home/.bashrc", "alias ll='ls -l'\n");
        world.set("HOME", world.path("home").to_str().unwrap());
        let (world, is_root) = (world.isolated(), rustix::process::geteuid().is_root());
        world.sh(&format!("cd ../tmp; {}\ncd; {mounts}", if is_root { OPEN_TUNNEL } else { "" }));
        world.unprivileged()
    }

    /// Makes all later commands run the belay that is built with the portable `sys`.
    #[must_use]
    pub fn portable(self) -> Self {
        self.running(&target_directory().join("belay-portable"))
    }

    /// Whether `BELAY_BIN` names the portable build.
    pub fn is_portable() -> bool {
        std::env::var("BELAY_BIN").is_ok_and(|path| path.ends_with("belay-portable"))
    }

    /// Makes all later commands run another build of belay.
    #[must_use]
    pub fn running(mut self, program: &Path) -> Self {
        assert!(program.exists(), "{} is not built; tests/run builds it", program.display());
        self.program = program.to_owned();
        self
    }

    /// Sets an environment variable for all later commands.
    pub fn set(&mut self, name: &str, value: &str) {
        self.settings.push((name.to_owned(), value.to_owned()));
    }

    /// From here on belay starts `script` in place of QEMU.
    pub fn wrap_qemu(&mut self, script: &str) {
        self.write("tmp/bin/qemu-system-x86_64", script);
        self.sh("chmod +x ../tmp/bin/*");
        self.set("PATH", &format!("{}:{SEARCH_PATH}", self.path("tmp/bin").display()));
    }

    /// The process that holds a file of this name open in the store.
    pub fn holder_of(&self, name: &str) -> Option<u32> {
        let holds = |pid: &u32| {
            let open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            open.filter_map(|fd| fd.path().read_link().ok())
                .any(|path| path.starts_with(self.store()) && path.ends_with(name))
        };
        fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .find(holds)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn store(&self) -> PathBuf {
        self.path("store")
    }

    /// The directory that commands start in.
    pub fn project(&self) -> PathBuf {
        self.path("project")
    }

    pub fn program(&self) -> &Path {
        &self.program
    }

    pub fn environment(&self) -> Vec<(String, String)> {
        let text = |path: PathBuf| path.into_os_string().into_string().unwrap();
        let own = [
            ("HOME", text(self.path(""))),
            ("BELAY_HOME", text(self.store())),
            ("BELAY", text(self.program.clone())),
            ("TMPDIR", text(self.path("tmp"))),
            (
                "PATH",
                std::env::var("BELAY_TEST_PATH")
                    .map_or_else(|_| SEARCH_PATH.to_owned(), |first| format!("{first}:{SEARCH_PATH}")),
            ),
            ("TZ", "UTC".to_owned()),
            ("LANG", "C.UTF-8".to_owned()),
        ];
        own.into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .chain(self.settings.iter().cloned())
            .collect()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let directory = if self.project().is_dir() { self.project() } else { self.path("") };
        let mut command =
            Command::new(if self.namespaces.is_some() { "nsenter".as_ref() } else { program.as_ref() });
        if let Some(holder) = &self.namespaces {
            let as_user = ["--user", "--preserve-credentials"]
                .into_iter()
                .filter(|_| !rustix::process::geteuid().is_root());
            command.args(as_user).args(["--net", "--mount", "--target", &holder.id().to_string()]);
            command.args(
                self.user.iter().flat_map(|user| [format!("--setuid={user}"), format!("--setgid={user}")]),
            );
            command.arg(format!("--wdns={}", directory.display())).arg(program);
        }
        command.env_clear().envs(self.environment()).current_dir(directory).stdin(Stdio::null());
        if let Some(user) = self.user.filter(|_| self.namespaces.is_none()) {
            command.uid(user).gid(user);
        }
        command
    }

    pub fn belay(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = self.command(&self.program);
        command.args(arguments);
        command
    }

    /// Runs belay with `line`, which is split as a shell would split it.
    pub fn try_run(&self, line: &str) -> Outcome {
        Outcome::of(self.command("sh").args(["-c", &format!("exec \"$BELAY\" {line}")]))
    }

    /// Like [`try_run`](Self::try_run), but belay must succeed. Returns its standard output.
    pub fn run(&self, line: &str) -> String {
        self.try_run(line).succeeded(line)
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("--json {line}"))).unwrap()
    }

    /// Runs a bash script in the project. It must succeed.
    pub fn sh(&self, script: &str) -> String {
        Outcome::of(self.command("bash").args(["--norc", "-euc", script])).succeeded(script)
    }

    /// Runs a bash script in a sandbox's default directory, without checkpoints. It must succeed.
    pub fn inside(&self, sandbox: &str, script: &str) -> String {
        let mut from_outside = self.command("env");
        from_outside.args(["-C", "/"]).arg(&self.program);
        Outcome::of(from_outside.args(["exec", sandbox, "--no-checkpoint", "--", "bash", "-euc", script]))
            .succeeded(script)
            .trim()
            .to_owned()
    }

    /// Runs belay as [`try_run`](Self::try_run) does, with `input` on its standard input.
    pub fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Outcome {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input.as_ref()).and_then(|()| file.rewind()).unwrap();
        Outcome::of(self.command("sh").args(["-c", &format!("exec \"$BELAY\" {line}")]).stdin(file))
    }

    /// Writes a file below the scratch home.
    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn configure(&self, text: &str) {
        self.write(".config/belay/config.toml", text);
    }

    /// Makes the project a git repository, whose branch `main` has all its files in the commit "start".
    pub fn init_repository(&self) {
        self.write(".gitconfig", "[user]\nname = belay\nemail = belay@example.com\n");
        self.sh("git init -qb main; git add -A; git commit -qm start --allow-empty");
    }

    /// Tracks the project as the sandbox `app`.
    pub fn track(&self) {
        self.run("sandbox create app --folder .");
    }
}

impl Drop for World {
    /// Stops machines and watchers, even after a failed test, since they outlive the commands that started them.
    fn drop(&mut self) {
        let _ = fs::set_permissions(self.store(), fs::Permissions::from_mode(0o700));
        let listed: Value =
            serde_json::from_str(&self.try_run("sandbox ls --json").stdout).unwrap_or_default();
        for sandbox in listed.as_array().into_iter().flatten() {
            if sandbox["state"] == "running" {
                self.try_run(&format!("sandbox rm -y {}", sandbox["name"]));
            } else if sandbox["watched"] == "everything" {
                self.try_run(&format!("watch --stop {}", sandbox["name"]));
            }
        }
        let _ = self.namespaces.take().map(|mut holder| holder.wait());
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
            bytes: output.stdout,
        }
    }

    #[track_caller]
    pub fn succeeded(self, what: &str) -> String {
        assert_eq!(self.code, 0, "{what}\n{}{}", self.stdout, self.stderr);
        self.stdout
    }
}

/// Starts a program, and waits for it to print `ready`.
#[track_caller]
pub fn started(command: &mut Command) -> Child {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "ready\n", "{command:?}");
    child
}

/// A background process that is killed when this value is dropped.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The children of a process, from all of its threads.
pub fn processes_under(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: Vec<String> =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.iter().flat_map(|list| list.split_whitespace()).map(|child| child.parse().unwrap()).collect()
}

/// Whether the process exists and has not exited. A zombie does not count.
pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}
