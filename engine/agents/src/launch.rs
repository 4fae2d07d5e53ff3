//! Builds the command that starts an agent in a sandbox, with hooks and belay's MCP server set up.

use std::ffi::OsString;
use std::path::Path;

use belay_backends::program::Exec;
use belay_base::error::{Error, Result};
use belay_engine::exec::shown_line;
use belay_history::sandbox::Sandbox;
use belay_wire::inside::PROGRAM;
use serde_json::json;

use crate::admit::admit;
use crate::known::facts::Server;
use crate::known::{Agent, Profile};
use crate::placement::workdir;
use crate::provision::{provision, provision_hooks};
use crate::sign_in::{CODEX_URL, RealCredentials};

/// The variable that tells a hook on the host which sandbox its agent was launched in.
pub const SANDBOX_VARIABLE: &str = "BELAY_SANDBOX";

/// Like [`equip`], for an agent that the user starts in `project` with the extra variables `env`, which
/// `profile` has too.
pub fn launch(
    sandbox: &Sandbox,
    argv: &[OsString],
    project: &Path,
    profile: &Profile,
    mut env: Vec<(OsString, OsString)>,
    real: RealCredentials,
) -> Result<Exec> {
    let mut exec = equip(sandbox, argv, profile, real)?;
    // `equip` saw these variables through the profile, so any value that it has set takes priority.
    env.retain(|(name, _)| exec.env.iter().all(|(own, _)| own != name));
    belay_backends::secrets::warn_of_credentials(sandbox, &env)?;
    exec.env.extend(env);
    (exec.workdir, exec.follow_rewinds) = (workdir(sandbox, project)?, true);
    Ok(exec)
}

/// What the user must do before `agent` runs belay's hooks on the host. `None` once it has done so in the sandbox.
pub fn awaited_approval(sandbox: &Sandbox, agent: Agent) -> Result<Option<&'static str>> {
    let is_new = sandbox.runs()?.iter().all(|run| run.actor != agent.name());
    Ok(agent.approval().filter(|_| is_new && !sandbox.capabilities().isolates_programs))
}

/// Installs the agent that `argv` starts in a machine that lacks it. Nothing of the user's enters the machine.
pub fn install(machine: &Sandbox, argv: &[OsString]) -> Result<()> {
    let own = Agent::find_in(argv).filter(|(_, place)| *place == 0);
    own.map_or(Ok(()), |(agent, _)| crate::provision::install(machine, agent, &argv[0]))
}

/// Sets up the hooks, and returns the command that starts the agent. In a machine, a program that belay does not
/// know gets the hooks of every known agent.
pub fn equip(sandbox: &Sandbox, argv: &[OsString], profile: &Profile, real: RealCredentials) -> Result<Exec> {
    let (found, mut exec) = (Agent::find_in(argv), Exec::new(argv));
    exec.title = Some(shown_line(argv));
    let profile = &profile.with_assignments(&argv[..found.map_or(0, |(_, place)| place)]);
    let agent = found.map(|(agent, _)| agent);
    if agent == Some(Agent::Claude) && argv.iter().any(|word| word == "--bare") {
        return Err(Error::usage("Claude Code runs no hooks under --bare, so its steps would not be saved")
            .with_hint("leave --bare out, or run it as one step with `belay exec`"));
    }
    let program = if sandbox.capabilities().isolates_programs {
        Path::new(PROGRAM)
    } else {
        &sandbox.engine.host.program
    };
    match (sandbox.capabilities().isolates_programs, agent) {
        (false, agent) => {
            agent.map_or(Ok(()), |agent| equip_on_host(sandbox, agent, profile))?;
            exec.env.push((SANDBOX_VARIABLE.into(), sandbox.name.as_str().into()));
        }
        (true, agent) if sandbox.backend.container().is_some() => {
            exec.env = admit(sandbox, agent, profile, real)?
        }
        (true, Some(agent)) => {
            let own_program = found.filter(|(_, place)| *place == 0).map(|_| &argv[0]);
            exec.env = provision(sandbox, agent, own_program, profile, real)?;
        }
        (true, None) => provision_hooks(sandbox)?,
    }
    if let Some((agent, place)) = found {
        // In `env KEY=value claude`, the variable is set already, and to a placeholder.
        for word in &mut exec.argv[..place] {
            let is_set = |(name, _): &&(OsString, _)| {
                word.as_encoded_bytes().starts_with(&[name.as_encoded_bytes(), b"="].concat())
            };
            if let Some((name, value)) = exec.env.iter().find(is_set) {
                *word = [&**name, value].join("=".as_ref());
            }
        }
        let url = exec.env.iter().find(|(name, _)| name == CODEX_URL).filter(|_| agent == Agent::Codex);
        let url = url.map(|(_, url)| {
            ["-c".into(), format!("openai_base_url={}", json!(url.to_string_lossy())).into()]
        });
        add_server(&mut exec, sandbox, agent, place, program);
        exec.argv.splice(place + 1..place + 1, url.into_iter().flatten());
    }
    Ok(exec)
}

fn equip_on_host(sandbox: &Sandbox, agent: Agent, profile: &Profile) -> Result<()> {
    let (directory, program) = (agent.user_directory(profile), &sandbox.engine.host.program);
    let mut files = vec![agent.install_hooks(&directory, program, profile)?];
    files.extend(agent.install_server(&directory, program)?);
    files.iter().flat_map(|file| &file.warning).for_each(|warning| sandbox.engine.reporter.notice(warning));
    if let Some(file) = files.iter().find(|file| file.changed) {
        let (path, name) = (file.path.display(), agent.name());
        sandbox
            .engine
            .reporter
            .notice(&format!("belay is now in {path}; `belay hook remove {name}` takes it out"));
    }
    Ok(())
}

/// Tells the agent, which is word number `place` of its command, of belay's MCP server.
fn add_server(exec: &mut Exec, sandbox: &Sandbox, agent: Agent, place: usize, program: &Path) {
    let mut arguments = vec!["mcp", "serve", "--actor", agent.name()];
    // Only a folder is named here. A machine's agent may be forked into a machine with another name.
    arguments.extend(sandbox.host_root().map(|_| ["--sandbox", sandbox.name.as_str()]).into_iter().flatten());
    let program = program.to_string_lossy();
    let (command, words) = (json!(program), json!(arguments));
    let flags = match agent.facts().server {
        Server::Flag(flag) => {
            vec![format!("{flag}={}", json!({"mcpServers": {"belay": {"command": command, "args": words}}}))]
        }
        Server::Override => {
            let passed = json!(["BELAY_HOME", "BELAY_CONFIG", "XDG_DATA_HOME", "XDG_CONFIG_HOME"]);
            let server = format!("{{command={command},args={words},env_vars={passed},tool_timeout_sec=600}}");
            vec!["-c".to_owned(), format!("mcp_servers.belay={server}")]
        }
        Server::Variable(name) => {
            arguments.insert(0, &program);
            // With any plugin, opencode first installs a package. Where it cannot, npm's retries would take over a minute.
            exec.env.push(("npm_config_fetch_retries".into(), "0".into()));
            return exec.env.push((name.into(), json!(arguments).to_string().into()));
        }
        Server::File(_) => return,
    };
    exec.argv.splice(place + 1..place + 1, flags.into_iter().map(Into::into));
}
