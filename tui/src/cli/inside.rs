//! Answers `belay` commands that are run inside a machine. Only a few are offered, and only for that machine.

use std::path::Path;

use belay_backends::supervised::inside::Inside;
use belay_base::error::{Error, ErrorKind, Result};
use belay_view::{preview, visible};
use belay_wire::inside::{Answer, RestoreCause};
use clap::Parser;

use super::args::{Cli, Command, Hook, McpCommand};
use super::{USAGE_ERROR, hook, recorder};
use crate::mcp;

const OFFERED: &str =
    "inside a sandbox, belay has `checkpoint [--label TEXT]`, `hook AGENT`, `mcp serve` and `shell-init`";

pub(super) fn answer(inside: Inside) -> Answer {
    let parsed =
        Cli::try_parse_from(["belay"].into_iter().chain(inside.arguments.iter().map(String::as_str)));
    let (json, command) = parsed.map_or((false, None), |cli| (cli.json, cli.command));
    let is_own = |name: &str| name == "." || name == inside.sandbox.name().as_str();
    let answer = match command {
        Some(Command::Hook(Hook { command: None, agent: Some(agent), wait })) => {
            Ok(hook::answer_inside(inside, agent, wait))
        }
        Some(Command::Record(record)) => recorder::record_inside(&inside, &record),
        Some(Command::ShellInit { shell }) => {
            Ok(printing(recorder::script(shell, Path::new(belay_wire::inside::PROGRAM))))
        }
        Some(Command::Mcp(McpCommand::Serve(serve))) => {
            mcp::answer_inside(inside, serve.settings()).map(printing)
        }
        Some(Command::Checkpoint { command: None, sandbox, label }) if is_own(&sandbox.name) => {
            checkpoint(&inside, label.as_deref(), json)
        }
        _ => {
            let code =
                if inside.arguments.first().is_some_and(|word| word == "hook") { 1 } else { USAGE_ERROR };
            return Answer { code, ..Answer::failure(OFFERED) };
        }
    };
    answer.unwrap_or_else(Answer::failure)
}

pub(super) fn printing(text: String) -> Answer {
    Answer { output: text.into_bytes().into(), ..Answer::default() }
}

/// Takes a checkpoint for the guest. If a rewind returns to the moment of this request, the request fails, so that
/// `belay checkpoint && CMD` does not run CMD again.
fn checkpoint(inside: &Inside, label: Option<&str>, json: bool) -> Result<Answer> {
    if let Some(restored) = inside.restored.as_ref().filter(|restored| restored.cause != RestoreCause::Start)
    {
        return Err(Error::new(ErrorKind::Cancelled, visible(&restored.text)));
    }
    let saved = belay_engine::checkpoint::checkpoint(&inside.sandbox.acting_as("guest"), label)?;
    let text = if json {
        serde_json::json!(saved).to_string()
    } else {
        visible(&preview::saved(&saved)).into_owned()
    };
    Ok(printing(text + "\n"))
}
