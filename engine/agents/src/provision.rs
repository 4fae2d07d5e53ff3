//! Gives a machine what an agent needs: its program, hosts, hooks, logins and preferences.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use belay_backends::info::info;
use belay_backends::machine::logins::Logins;
use belay_backends::machine::runner::program_in_machine;
use belay_backends::machine::spec::MachineSpec;
use belay_backends::network_rules::{allow, while_allowing};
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
use belay_wire::inside::{AGENTS, MAX_LOGIN, PROGRAM};
use belay_wire::{Attachment, Task};
use bstr::ByteSlice;
use tar::EntryType;
use ureq::http::Uri;

use crate::known::{Agent, Profile};
use crate::settings::MAX_SETTINGS;
use crate::{gemini, settings};

/// A modification time so old that any other version of the file counts as newer.
const LONG_AGO: u64 = 1;
/// Preferences that name programs or paths of the host, or that switch hooks off.
const HOST_ONLY: [&str; 9] = [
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

/// Codex ignores this variable, so belay passes its value to Codex as a setting.
pub(crate) const CODEX_URL: &str = "OPENAI_BASE_URL";

/// A file's bytes, and its modification time.
type SmallFile = (Vec<u8>, u64);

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
) -> Result<Vec<(OsString, OsString)>> {
    program.map_or(Ok(()), |program| install(sandbox, agent, program))?;
    let (profile, login) = &with_stored_credentials(sandbox, agent, profile);
    allow_hosts(sandbox, agent, profile)?;
    let mut files = hook_files(sandbox, &[agent])?;
    files.extend(private_files(sandbox, agent, profile, login)?);
    deliver(sandbox, &format!("belay sets up {agent}"), &files).map(|()| variables(agent, profile))
}

/// Returns `profile` with added variables for the credentials and settings that the agent would otherwise find on
/// the host. Also returns Gemini CLI's login, if it is stored encrypted.
pub(crate) fn with_stored_credentials(
    sandbox: &Sandbox,
    agent: Agent,
    profile: &Profile,
) -> (Profile, Option<SmallFile>) {
    let (mut completed, directory, mut login) = (profile.clone(), agent.user_directory(profile), None);
    let mut fill = |name: &str, value: Option<OsString>| {
        completed
            .variables
            .extend(value.filter(|_| profile.variable(name).is_none()).map(|value| (name.into(), value)));
    };
    if agent == Agent::Codex {
        let has_login = directory.join(agent.facts().sign_in.logins[0]).exists();
        fill("CODEX_API_KEY", profile.variable("OPENAI_API_KEY").filter(|_| !has_login).map(Into::into));
        let config = read(&directory.join("config.toml"), MAX_SETTINGS);
        let config = config.and_then(|(text, _)| toml::from_slice::<toml::Table>(&text).ok());
        fill(CODEX_URL, config.and_then(|config| Some(config.get("openai_base_url")?.as_str()?.into())));
    }
    if let Some((file, modified)) =
        read(&directory.join(gemini::CREDENTIALS), MAX_LOGIN as u64).filter(|_| agent == Agent::Gemini)
    {
        match gemini::Credentials::open(&file) {
            Some(opened) => {
                fill("GEMINI_API_KEY", opened.api_key.map(Into::into));
                login = opened.login.map(|login| (login, modified));
            }
            None => sandbox.engine.reporter.notice(&format!(
                "{} cannot be read, so {agent} may ask you to sign in",
                gemini::CREDENTIALS
            )),
        }
    }
    (completed, login)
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

fn install(sandbox: &Sandbox, agent: Agent, program: &OsString) -> Result<()> {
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
    if !has(&"npm".into())? {
        return Err(missing("no npm to install it with"));
    }
    sandbox.engine.reporter.step(&format!("installing {agent}"), 0, None)?;
    let mut exec =
        Exec::new(["npm", "install", "--global", "--no-audit", "--no-fund", "--no-update-notifier", package]);
    exec.user = Some("root".to_owned());
    let (finished, printed) =
        while_allowing(sandbox, "@npm", || exec_unattended(sandbox, &exec, &[], Duration::MAX))?;
    if finished.exit_code == Some(0) {
        return Ok(());
    }
    sandbox.engine.reporter.check_cancelled()?;
    let reason = printed.stderr.lines().find(|line| line.contains("error")).unwrap_or_default();
    Err(missing(&format!("`npm install --global {package}` failed: {reason}")))
}

/// Allows the hosts that the agent needs. Existing rules are kept, so a host that the user has denied stays denied.
pub(crate) fn allow_hosts(sandbox: &Sandbox, agent: Agent, profile: &Profile) -> Result<()> {
    let urls = agent.facts().sign_in.variables.iter().filter(|name| name.ends_with("_URL"));
    let urls = urls.filter_map(|name| profile.variable(name)?.to_str()?.parse::<Uri>().ok());
    let named = urls.filter_map(|url| {
        let default = if url.scheme_str() == Some("http") { 80 } else { 443 };
        Some((in_machine(url.host()?).to_owned(), url.port_u16().unwrap_or(default)))
    });
    let rules = info(sandbox)?.network;
    for (host, port) in agent.facts().sign_in.hosts.iter().map(|&host| (host.to_owned(), 443)).chain(named) {
        let target = format!("{host}:{port}");
        if !rules.iter().any(|rule| rule.target() == target || rule.target() == host) {
            allow(sandbox, &target)?;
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
    decrypted: &Option<SmallFile>,
) -> Result<Vec<Delivery>> {
    let (directory, logins) = (agent.user_directory(profile), Logins::of(sandbox));
    let newest = |&name: &&'static str| {
        let kept = logins.newest().iter().find(|login| login.path == agent.path_in_machine(name));
        let copies = [
            read(&directory.join(name), MAX_LOGIN as u64).filter(|_| name != gemini::CREDENTIALS),
            decrypted.clone().filter(|_| name == agent.facts().sign_in.logins[0]),
            kept.map(|kept| (kept.content.to_vec(), kept.modified)),
        ];
        Some((name, copies.into_iter().flatten().max_by_key(|(_, modified)| *modified)?))
    };
    let mut files: Vec<_> = agent.facts().sign_in.logins.iter().filter_map(newest).collect();
    // Without this file, Claude Code asks the user to sign in even though it has credentials.
    let has_variable = agent.facts().sign_in.variables.iter().any(|name| profile.variable(name).is_some());
    if agent == Agent::Claude && (has_variable || !files.is_empty()) {
        files.push((".claude.json", (br#"{"hasCompletedOnboarding":true}"#.into(), LONG_AGO)));
    }
    if let Some(name) = agent.facts().sign_in.preferences.first().copied() {
        let users = read(&directory.join(name), MAX_SETTINGS)
            .and_then(|(content, modified)| Some((portable(name, &content)?, modified)));
        // Always write a preferences file, even an empty one, so that the agent's directory is created.
        files.push((
            name,
            users.unwrap_or((if name.ends_with(".json") { "{}" } else { "" }.into(), LONG_AGO)),
        ));
    }

    let place = |name: &str| format!("{AGENTS}/{}", agent.path_in_machine(name));
    let paths: Vec<OsString> = files.iter().map(|(name, _)| place(name).into()).collect();
    let times = run_script(sandbox, "for file; do stat -c %Y \"$file\" || echo; done", &paths)?;
    let mut times = times.lines().map(|line| line.to_str().ok()?.parse::<u64>().ok());
    files.retain(|(_, (_, modified))| times.next().flatten() < Some(*modified));
    let delivery = |(name, (content, modified))| Delivery {
        path: place(name)[1..].to_owned(),
        content,
        modified: Some(modified),
    };
    Ok(files.into_iter().map(delivery).collect())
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

/// Translates the host's loopback address to the name by which a machine reaches it.
fn in_machine(host: &str) -> &str {
    if matches!(host, "localhost" | "127.0.0.1") { "host.internal" } else { host }
}

/// The user's variables for the agent, with its servers' addresses as a sandbox reaches them.
pub(crate) fn passed_variables(agent: Agent, profile: &Profile) -> Vec<(OsString, OsString)> {
    let pass = |name: &&str| {
        let value = profile.variable(name)?;
        let url = value.to_str().filter(|_| name.ends_with("_URL"));
        let moved = url.and_then(|url| {
            url.parse::<Uri>().ok()?.host().map(|host| url.replacen(host, in_machine(host), 1))
        });
        Some((OsString::from(name), moved.map_or_else(|| value.to_owned(), Into::into)))
    };
    let mut all: Vec<_> = agent.facts().sign_in.variables.iter().filter_map(pass).collect();
    // Gemini CLI runs no hooks in a folder that it does not trust, and nobody may have marked this one as trusted.
    all.extend((agent == Agent::Gemini).then(|| ("GEMINI_CLI_TRUST_WORKSPACE".into(), "true".into())));
    all
}

fn variables(agent: Agent, profile: &Profile) -> Vec<(OsString, OsString)> {
    let mut all = passed_variables(agent, profile);
    let home = agent.facts().moved_by.map(|(name, _)| name);
    all.extend(home.map(|name| (name.into(), format!("{AGENTS}/{}", agent.name()).into())));
    // Without this variable, Claude Code refuses to run in unattended mode as root.
    all.extend((agent == Agent::Claude).then(|| ("IS_SANDBOX".into(), "1".into())));
    all
}

fn read(path: &Path, limit: u64) -> Option<SmallFile> {
    let found = path.metadata().ok().filter(|found| found.is_file() && found.len() <= limit)?;
    Some((std::fs::read(path).ok()?, found.mtime() as u64))
}

/// Returns the preferences without the settings that work only on the host.
fn portable(name: &str, content: &[u8]) -> Option<Vec<u8>> {
    if name.ends_with(".toml") {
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
