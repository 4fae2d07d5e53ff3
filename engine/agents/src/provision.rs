//! Gives a machine what an agent needs: its program, hosts, hooks, logins and preferences.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use belay_backends::machine::logins::Logins;
use belay_backends::machine::runner::program_in_machine;
use belay_backends::machine::spec::MachineSpec;
use belay_backends::network_rules::while_allowing;
use belay_backends::program::Exec;
use belay_backends::supervised::{control, programs};
use belay_backends::tar_stream::through_pipe;
use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::TreePath;
use belay_base::risk::Risk;
use belay_engine::collect_output::exec_unattended;
use belay_engine::steps::beginning::Beginning;
use belay_engine::steps::open::in_step;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_image::tar_header::header;
use belay_net::secrets::stored::Document;
use belay_wire::inside::{AGENTS, MAX_LOGIN, PROGRAM};
use belay_wire::{Attachment, Task};
use bstr::ByteSlice;
use tar::EntryType;

use crate::known::{Agent, Profile};
use crate::settings::MAX_SETTINGS;
use crate::sign_in::{RealCredentials, SignIn};
use crate::{gemini, settings};

/// A modification time so old that any other version of the file counts as newer.
const LONG_AGO: u64 = 1;
const INSTALL_NPM: &str = include_str!("install_npm.sh");
const CLAUDE_STATE: &str = ".claude.json";
/// Preferences that name programs or paths of the host, or that switch hooks off.
const HOST_ONLY: [&str; 11] = [
    "mcp",
    "plugin",
    "hooks",
    "hooksConfig",
    "disableAllHooks",
    "mcpServers",
    "mcp_servers",
    "statusLine",
    "apiKeyHelper",
    "notify",
    "projects",
];

/// A file to write into a machine. Its path is relative to the machine's root.
struct Delivery {
    path: String,
    content: Vec<u8>,
    modified: Option<u64>,
}

/// Sets the agent up, and returns the variables to start it with. `program` is installed if the machine lacks it.
pub(crate) fn provision(
    sandbox: &Sandbox,
    agent: Agent,
    program: Option<&OsString>,
    profile: &Profile,
    real: RealCredentials,
) -> Result<Vec<(OsString, OsString)>> {
    program.map_or(Ok(()), |program| install(sandbox, agent, program))?;
    let sign_in = SignIn::set_up(sandbox, agent, profile, real)?;
    let mut files = hook_files(sandbox, &[agent])?;
    files.extend(private_files(sandbox, agent, profile, &sign_in)?);
    deliver(sandbox, &format!("belay sets up {agent}"), &files)?;
    if agent == Agent::Opencode {
        // No variable moves opencode's login alone.
        let link =
            r#"mkdir -p ~/.local/share/opencode && test -e "$1" && ln -sf "$1" ~/.local/share/opencode/"#;
        run_script(sandbox, link, &[format!("{AGENTS}/{}", agent.path_in_machine("auth.json")).into()])?;
    }
    let mut variables = sign_in.variables();
    variables.extend(
        agent
            .facts()
            .in_machine
            .variable
            .map(|name| (name.into(), format!("{AGENTS}/{}", agent.name()).into())),
    );
    // Without this variable, Claude Code refuses to run in unattended mode as root.
    variables.extend((agent == Agent::Claude).then(|| ("IS_SANDBOX".into(), "1".into())));
    Ok(variables)
}

pub(crate) fn provision_hooks(sandbox: &Sandbox) -> Result<()> {
    deliver(sandbox, "belay sets up its hooks", &hook_files(sandbox, Agent::ALL)?)
}

/// Runs a shell script in the machine, and returns its output. No checkpoint is taken and no step is recorded.
pub(crate) fn run_script(sandbox: &Sandbox, script: &str, arguments: &[OsString]) -> Result<Vec<u8>> {
    let exec = Exec::new(["sh", "-c", script, "sh"].map(OsString::from).iter().chain(arguments));
    let program = program_in_machine(sandbox, &exec, Attachment::Pipes)?;
    // The buffer has a fixed size, because a guest could print without end.
    let mut printed = io::Cursor::new(vec![0; crate::transcript_end::TRANSCRIPT_END].into_boxed_slice());
    control::open(sandbox, Task::Run(program), false)?.finish(&mut printed, &mut io::sink(), &|_| ())?;
    Ok(printed.get_ref()[..printed.position() as usize].to_vec())
}

pub(crate) fn install(sandbox: &Sandbox, agent: Agent, program: &OsString) -> Result<()> {
    let has = |program: &OsString| {
        Ok::<_, Error>(!run_script(sandbox, "command -v \"$1\"", std::slice::from_ref(program))?.is_empty())
    };
    if has(program)? || program.as_bytes().contains(&b'/') {
        return Ok(());
    }
    let missing = |why: &str| {
        Error::new(
            ErrorKind::MissingTool,
            format!("{} has no {}, and {why}", sandbox.name, program.display()),
        )
        .with_hint(format!(
            "install it with `belay shell {}`, or start from an --image that has it",
            sandbox.name
        ))
    };
    let package = agent.facts().package.ok_or_else(|| missing("belay knows no package of it"))?;
    let steps = [
        ("npm", "@apt", vec!["sh", "-c", INSTALL_NPM]),
        (
            agent.name(),
            "@npm",
            vec!["npm", "install", "--global", "--no-audit", "--no-fund", "--no-update-notifier", package],
        ),
    ];
    for (what, preset, argv) in steps.into_iter().skip(has(&"npm".into())?.into()) {
        sandbox.engine.reporter.step(&format!("installing {what}"), 0, None)?;
        let exec = Exec {
            user: Some("root".to_owned()),
            title: (what == "npm").then(|| "belay installs npm".to_owned()),
            ..Exec::new(argv)
        };
        let run = || exec_unattended(sandbox, &exec, &[], Duration::MAX);
        let (finished, printed) = match while_allowing(sandbox, preset, run) {
            // Nothing names the hosts of this package manager. The sandbox's own rules may allow them.
            Err(error) if error.kind() == ErrorKind::MissingTool => run(),
            outcome => outcome,
        }?;
        sandbox.engine.reporter.check_cancelled()?;
        if finished.exit_code != Some(0) {
            let reason = printed
                .stderr
                .lines()
                .find(|line| line.to_lowercase().contains("error") || line.starts_with("E:"));
            return Err(missing(&format!(
                "installing {what} failed: {}",
                reason.or(printed.stderr.lines().last()).unwrap_or_default()
            )));
        }
    }
    Ok(())
}

/// The machine's hook files that are missing or out of date, each with its new content.
fn hook_files(sandbox: &Sandbox, agents: &[Agent]) -> Result<Vec<Delivery>> {
    let (files, mut wanted) = (sandbox.files(Moment::Now)?, Vec::new());
    for (agent, path, events) in
        agents.iter().flat_map(|agent| agent.system_files().map(move |(path, events)| (agent, path, events)))
    {
        let old = files.read_path(&TreePath::machine_root().join(path), MAX_SETTINGS)?.unwrap_or_default();
        let content = agent.wire(&old, path, &events, Path::new(PROGRAM))?;
        wanted.extend((content != old).then(|| Delivery { path: path.to_owned(), content, modified: None }));
    }
    Ok(wanted)
}

/// The login and preference files that the machine lacks, or has only in an older version.
fn private_files(
    sandbox: &Sandbox,
    agent: Agent,
    profile: &Profile,
    sign_in: &SignIn,
) -> Result<Vec<Delivery>> {
    let place = |name: &str| format!("{AGENTS}/{}", agent.path_in_machine(name));
    let delivery = |name: &str, content: Vec<u8>, modified: u64| Delivery {
        path: place(name)[1..].to_owned(),
        content,
        modified: Some(modified),
    };
    // Each file is paired with whether it must replace even a newer copy.
    let (logins, mut files) = (Logins::of(sandbox), Vec::new());
    for path in agent.login_files(profile) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let (name, content) = match &*name {
            gemini::CREDENTIALS => {
                (agent.facts().sign_in.logins[0], sign_in.decrypted_login().map(Vec::from))
            }
            // Nearly all of it is about the host's projects.
            CLAUDE_STATE => continue,
            name => (name, sign_in.content_of(&path)),
        };
        let is_forced = sign_in.has_changed(&path);
        let kept =
            logins.newest().iter().find(|login| login.path == agent.path_in_machine(name) && !is_forced);
        let copies = [
            content.zip(modified(&path, MAX_LOGIN as u64)),
            kept.map(|kept| (kept.content.to_vec(), kept.modified)),
        ];
        let newest = copies.into_iter().flatten().max_by_key(|(_, modified)| *modified);
        files.extend(newest.map(|(content, modified)| (delivery(name, content, modified), is_forced)));
    }
    if agent == Agent::Claude {
        let path = &agent.login_files(profile)[1];
        let users = sign_in.content_of(path).and_then(|content| Document::parse(path, &content));
        let key = users.and_then(|own| own.tree.get("primaryApiKey").cloned());
        // Without this file, Claude Code asks the user to sign in even though it has credentials.
        if key.is_some() || !files.is_empty() || !sign_in.variables().is_empty() {
            let mut state = serde_json::json!({"hasCompletedOnboarding": true});
            key.into_iter().for_each(|key| state["primaryApiKey"] = key);
            files.push((
                delivery(CLAUDE_STATE, state.to_string().into(), LONG_AGO),
                sign_in.has_changed(path),
            ));
        }
    }
    for (index, (name, path)) in
        agent.facts().sign_in.preferences.iter().zip(agent.preference_files(profile)).enumerate()
    {
        let users = sign_in
            .content_of(&path)
            .and_then(|content| portable(name, &content))
            .zip(modified(&path, MAX_SETTINGS));
        // Always write the main file, even an empty one, so that the agent's directory is created.
        let empty = (index == 0).then(|| (if name.ends_with(".json") { "{}" } else { "" }.into(), LONG_AGO));
        files.extend(
            users
                .or(empty)
                .map(|(content, modified)| (delivery(name, content, modified), sign_in.has_changed(&path))),
        );
    }
    let paths = Vec::from_iter(files.iter().map(|(file, _)| format!("/{}", file.path).into()));
    let times = run_script(sandbox, "for file; do stat -c %Y \"$file\" || echo; done", &paths)?;
    let mut times = times.lines().map(|line| line.to_str().ok()?.parse::<u64>().ok());
    files.retain(|(file, is_forced)| times.next().flatten() < file.modified || *is_forced);
    Ok(files.into_iter().map(|(file, _)| file).collect())
}

fn deliver(sandbox: &Sandbox, title: &str, files: &[Delivery]) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let owner = MachineSpec::of(sandbox)?.owner();
    let pack = |pipe: &mut _| {
        let mut archive = tar::Builder::new(pipe);
        let mut add = |path: &Path, kind, content: &[u8], modified: Option<u64>| {
            let is_private = path.starts_with(&AGENTS[1..]);
            let mode = if kind == EntryType::Directory {
                0o700
            } else if is_private {
                0o600
            } else {
                0o644
            };
            let (mut header, (uid, gid)) =
                (header(kind, mode, content.len() as u64), if is_private { owner } else { (0, 0) });
            header.set_uid(uid.into());
            header.set_gid(gid.into());
            modified.into_iter().for_each(|seconds| header.set_mtime(seconds));
            archive.append_data(&mut header, path, content)
        };
        for Delivery { path, content, modified } in files {
            let is_below =
                |above: &&Path| above.parent().is_some_and(|parent| parent.starts_with(&AGENTS[1..]));
            let directories: Vec<&Path> = Path::new(path).ancestors().skip(1).take_while(is_below).collect();
            directories
                .iter()
                .rev()
                .try_for_each(|directory| add(directory, EntryType::Directory, &[], None))?;
            add(Path::new(path), EntryType::Regular, content, *modified)?;
        }
        archive.finish()
    };
    in_step(
        sandbox,
        &Beginning::new(sandbox, "set up", title, &(Risk::NONE, Default::default())),
        "set up the agent",
        || through_pipe(pack, |archive| programs::unpack(sandbox, archive, &TreePath::machine_root())),
    )
}

/// The file's modification time. `None` if it is missing, or larger than `limit`.
fn modified(path: &Path, limit: u64) -> Option<u64> {
    path.metadata()
        .ok()
        .filter(|found| found.is_file() && found.len() <= limit)
        .map(|found| found.mtime() as u64)
}

/// Returns the preferences without the settings that work only on the host.
fn portable(name: &str, content: &[u8]) -> Option<Vec<u8>> {
    if name == ".env" {
        return Some(content.to_vec());
    } else if name.ends_with(".toml") {
        let mut table: toml::Table = toml::from_slice(content).ok()?;
        table.retain(|key, _| !HOST_ONLY.contains(&key));
        table.get_mut("features").and_then(|features| features.as_table_mut()?.remove("hooks"));
        return Some(table.to_string().into_bytes());
    }
    let strip = |root: &jsonc_parser::cst::CstObject| {
        HOST_ONLY.iter().filter_map(|key| root.get(key)).for_each(|property| property.remove());
        Some(())
    };
    settings::rewrite(content, strip).ok()
}
