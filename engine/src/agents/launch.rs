//! Builds the command that starts an agent in a sandbox, with hooks and belay's MCP server set up.

use std::ffi::OsString;
use std::path::Path;

use belay_base::error::{Error, Result};
use belay_wire::inside::PROGRAM;
use serde_json::json;

use super::provision::CODEX_URL;
use super::{Agent, Profile};
use crate::exec::{Exec, shown_line};
use crate::sandbox::Sandbox;

/// Where the project is mounted in a machine that is created for an agent.
pub const PROJECT_MOUNT: &str = "/work";
/// The variable that tells a hook on the host which sandbox its agent was launched in.
pub const SANDBOX_VARIABLE: &str = "BELAY_SANDBOX";

impl Sandbox {
    /// Sets up the hooks, and returns the command that starts the agent. In a machine, a program that belay does not
    /// know gets the hooks of every known agent.
    pub fn equip(&self, argv: &[OsString], profile: &Profile) -> Result<Exec> {
        let (found, mut exec) = (Agent::find_in(argv), Exec::new(argv));
        exec.title = Some(shown_line(argv));
        let profile = &profile.with_assignments(&argv[..found.map_or(0, |(_, place)| place)]);
        let agent = found.map(|(agent, _)| agent);
        if agent == Some(Agent::Claude) && argv.iter().any(|word| word == "--bare") {
            return Err(Error::usage(
                "Claude Code runs no hooks under --bare, so its steps would not be saved",
            )
            .with_hint("leave --bare out, or run it as one step with `belay exec`"));
        }
        let program = if self.folder().is_some() { &self.engine.host.program } else { Path::new(PROGRAM) };
        match (self.folder(), agent) {
            (Some(_), agent) => {
                agent.map_or(Ok(()), |agent| self.equip_on_host(agent, profile))?;
                exec.env.push((SANDBOX_VARIABLE.into(), self.name.as_str().into()));
            }
            (None, Some(agent)) => {
                let own_program = found.filter(|(_, place)| *place == 0).map(|_| &argv[0]);
                exec.env = self.provision(agent, own_program, profile)?;
            }
            (None, None) => self.provision_hooks()?,
        }
        if let Some((agent, place)) = found {
            let url = exec.env.iter().find(|(name, _)| name == CODEX_URL).filter(|_| agent == Agent::Codex);
            let url = url.map(|(_, url)| {
                ["-c".into(), format!("openai_base_url={}", json!(url.to_string_lossy())).into()]
            });
            exec.argv.splice(
                place + 1..place + 1,
                url.into_iter().flatten().chain(self.server_arguments(agent, program)),
            );
        }
        Ok(exec)
    }

    fn equip_on_host(&self, agent: Agent, profile: &Profile) -> Result<()> {
        let (directory, program) = (agent.user_directory(profile), &self.engine.host.program);
        let mut files = vec![agent.install_hooks(&directory, program, profile)?];
        if self.server_arguments(agent, program).is_empty() {
            files.push(agent.install_server(&directory, program)?);
        }
        files.iter().flat_map(|file| &file.warning).for_each(|warning| self.engine.reporter.notice(warning));
        if let Some(file) = files.iter().find(|file| file.changed) {
            let (path, name) = (file.path.display(), agent.name());
            self.engine
                .reporter
                .notice(&format!("belay is now in {path}; `belay hook remove {name}` takes it out"));
        }
        Ok(())
    }

    fn server_arguments(&self, agent: Agent, program: &Path) -> Vec<OsString> {
        let mut arguments = vec!["mcp", "serve", "--actor", agent.name()];
        // Only a folder is named here. A machine's agent may be forked into a machine with another name.
        arguments.extend(self.folder().map(|_| ["--sandbox", self.name.as_str()]).into_iter().flatten());
        let (command, arguments) = (json!(program.to_string_lossy()), json!(arguments));
        match agent {
            Agent::Claude => {
                vec![
                    format!(
                        "--mcp-config={}",
                        json!({"mcpServers": {"belay": {"command": command, "args": arguments}}})
                    )
                    .into(),
                ]
            }
            Agent::Codex => {
                let passed = json!(["BELAY_HOME", "BELAY_CONFIG", "XDG_DATA_HOME", "XDG_CONFIG_HOME"]);
                let server =
                    format!("{{command={command},args={arguments},env_vars={passed},tool_timeout_sec=600}}");
                vec!["-c".into(), format!("mcp_servers.belay={server}").into()]
            }
            Agent::Cursor | Agent::Gemini => Vec::new(),
        }
    }
}
