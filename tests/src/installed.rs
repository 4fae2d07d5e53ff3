//! Third-party programs that tests use. Each set is installed once, and kept beside the belay binary.

use std::fs::{self, File};
use std::path::PathBuf;

use crate::world::{SEARCH_PATH, target_directory};
use crate::{Outcome, World};

const NPM: &str = r#"npm install --no-audit --no-fund --prefix "$0" "$@""#;
const PIP: &str = r#"python3 -m pip install --quiet --upgrade --target "$0" "$@""#;
/// Unpacks packages from the backports of Debian 12, through the mirror that this host's apt uses.
const BACKPORTS: &str = r#"mkdir -p "$0/lists/partial"; cd "$0"
    mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep -m 1 '/debian/$')
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm-backports main" > sources.list
    own="-qq -o Dir::Etc::SourceList=$0/sources.list -o Dir::Etc::SourceParts=- -o Dir::State::Lists=$0/lists -o Dir::Cache=$0"
    apt-get $own update; apt-get $own -t bookworm-backports download "$@"
    for package in *.deb; do dpkg-deb -x "$package" .; rm "$package"; done"#;

const AGENTS: &str = "@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 @google/gemini-cli@0.72.0
    @github/copilot@1.0.102 @qwen-code/qwen-code@0.24.4 opencode-ai@1.19.5
    @modelcontextprotocol/sdk@1.32.3 @modelcontextprotocol/client@2.6.0";
const OPENTELEMETRY: &str = "opentelemetry-sdk==1.45.3 opentelemetry-exporter-otlp-proto-http==1.45.1
    opentelemetry-exporter-otlp-proto-grpc==1.45.1 opentelemetry-exporter-otlp-json-http==0.66b1";
const JAVASCRIPT_TOOLS: &str =
    "bun@1.5.0 deno@2.9.6 @yarnpkg/cli-dist@4.19.0 jest@30.5.2 vitest@3.2.4 mocha@11.7.5";
const QEMU_10: &str = "qemu-system-x86 qemu-system-common qemu-system-data seabios";

impl World {
    /// Adds the agents that npm has to `PATH`, and the MCP SDK to `node_modules`.
    #[must_use]
    pub fn with_agents(self) -> Self {
        self.with_node_modules("test-agents", AGENTS)
    }

    /// Installs the same agents in the home of a world for containers, as `npm install --global` with a prefix does.
    #[must_use]
    pub fn with_agents_in_home(mut self) -> Self {
        let (kept, home) = (
            World::new().installed("test-agents", NPM, AGENTS).join("node_modules"),
            self.path("home/.agents"),
        );
        // Links spare a gigabyte. They stay the owner's, and need only be readable.
        let copy = format!("mkdir {home:?}; cp -al {kept:?} {home:?} || cp -a {kept:?} {home:?}");
        Outcome::of(std::process::Command::new("sh").args(["-ec", &copy])).succeeded(&copy);
        self.set("PATH", &format!("{}/node_modules/.bin:{SEARCH_PATH}", home.display()));
        self
    }

    /// Adds Bun, Deno, Yarn, Jest, Vitest and Mocha to `PATH`.
    #[must_use]
    pub fn with_javascript_tools(self) -> Self {
        self.with_node_modules("test-javascript", JAVASCRIPT_TOOLS)
    }

    fn with_node_modules(mut self, directory: &str, packages: &str) -> Self {
        let kept = self.installed(directory, NPM, packages);
        std::os::unix::fs::symlink(kept.join("node_modules"), self.path("node_modules")).unwrap();
        self.set("PATH", &format!("{}:{SEARCH_PATH}", self.path("node_modules/.bin").display()));
        self
    }

    /// Sets `PYTHONPATH` so that Harbor's reader of tasks can be imported. The rest of Harbor needs a later Python.
    #[must_use]
    pub fn with_harbor(mut self) -> Self {
        let script =
            format!("{PIP} --no-deps --ignore-requires-python; set -- pydantic toml pathspec; {PIP}");
        self.set("PYTHONPATH", self.installed("test-harbor", &script, "harbor==0.26.0").to_str().unwrap());
        self
    }

    /// Sets `PYTHONPATH` so that pytest can be imported.
    #[must_use]
    pub fn with_pytest(mut self) -> Self {
        self.set("PYTHONPATH", self.installed("test-pytest", PIP, "pytest==8.4.2").to_str().unwrap());
        self
    }

    /// Sets `PYTHONPATH` so that OpenTelemetry's Python SDK can be imported.
    #[must_use]
    pub fn with_opentelemetry(mut self) -> Self {
        self.set("PYTHONPATH", self.opentelemetry().to_str().unwrap());
        self
    }

    /// Returns the directory in which OpenTelemetry's Python SDK is installed.
    pub fn opentelemetry(&self) -> PathBuf {
        self.installed("test-opentelemetry", PIP, OPENTELEMETRY)
    }

    /// From here on belay starts QEMU 10, with that version's firmware.
    pub fn use_qemu_10(&mut self) {
        let root = self.installed("test-qemu-10", BACKPORTS, QEMU_10);
        self.wrap_qemu(&format!(
            "#!/bin/sh\nroot={root:?}\nQEMU_MODULE_DIR=$root/usr/lib/x86_64-linux-gnu/qemu \
             exec \"$root/usr/bin/qemu-system-x86_64\" -L \"$root/usr/share/qemu\" -L \"$root/usr/share/seabios\" \"$@\"\n"
        ));
    }

    /// Installs `packages` unless they are already there, and returns their directory. `script` does the installing,
    /// with the directory as `$0` and the packages as its arguments.
    fn installed(&self, directory: &str, script: &str, packages: &str) -> PathBuf {
        let kept = target_directory().join(directory);
        let (lock, done) = (File::create(kept.with_extension("lock")).unwrap(), kept.join("installed"));
        lock.lock().unwrap();
        if fs::read_to_string(&done).ok().as_deref() != Some(packages) {
            let mut shell = self.command("sh");
            Outcome::of(shell.args(["-ec", script]).arg(&kept).args(packages.split_whitespace()))
                .succeeded(script);
            fs::write(done, packages).unwrap();
        }
        kept
    }
}
