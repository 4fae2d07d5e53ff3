//! `belay hook AGENT`. The hook always answers in time and with exit code 0, whatever goes wrong. Agents treat other
//! codes as a refusal, and after their timeout they run the command without a checkpoint.

use std::io::{IsTerminal, Read, Write};
use std::process::ExitCode;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use belay_agents::answer::HookAnswer;
use belay_agents::event::HookEvent;
use belay_agents::hook::{Caller, hook};
use belay_agents::known::Agent;
use belay_backends::supervised::inside::Inside;
use belay_base::error::Result;
use belay_base::sys::processes;
use belay_environment as environment;
use belay_tracing::Recorder;
use belay_wire::inside::Answer;
use bstr::ByteSlice;

use super::args::Hook;
use crate::config::Config;

const MAX_EVENT: u64 = 64 << 20;
/// Extra time after the deadline, in which the hook can record that it missed the deadline.
const GRACE: Duration = Duration::from_secs(2);

pub(super) fn run(agent: Agent, wait: u16) -> ExitCode {
    let (deadline, mut input) = (Instant::now() + Duration::from_secs(wait.into()), Vec::new());
    if std::io::stdin().is_terminal() {
        eprintln!("{agent} calls this with an event; `belay hook install {}` sets that up", agent.name());
        return super::USAGE_ERROR.into();
    }
    // After a read error, treat the bytes read so far as a truncated event.
    let _ = std::io::stdin()
        .take(MAX_EVENT)
        .read_to_end(&mut input)
        .and_then(|_| std::io::copy(&mut std::io::stdin(), &mut std::io::sink()));
    let event =
        HookEvent::parse(agent, &input, &environment::current_directory().unwrap_or_else(|_| "/".into()));
    let work = move |event: &HookEvent| on_host(event, deadline).unwrap_or_else(|error| event.unsaved(error));
    let mut answer = in_time(&event, deadline, work);
    let is_outside = || {
        environment::launching_sandbox().is_none()
            && environment::store().map_or(true, |store| event.is_outside(&store))
    };
    // Outside every sandbox belay saves nothing anyway, so do not report its failure to the agent.
    if matches!(answer, HookAnswer::Unsaved { .. }) && is_outside() {
        answer = HookAnswer::Pass;
    }
    // Ignore a write error: an agent that has stopped listening needs no answer.
    let _ = std::io::stdout().write_all(event.reply(&answer).as_bytes());
    ExitCode::SUCCESS
}

/// Handles a hook call whose arguments do not parse. Returns `None` if the command line is not a hook call.
pub(super) fn answer_unparsed_call(error: &clap::Error) -> Option<ExitCode> {
    let words: Vec<String> =
        std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let is_call = words.first()? == "hook" && !words.iter().any(|word| word == "install" || word == "remove");
    if !is_call || !error.use_stderr() || std::io::stdin().is_terminal() {
        return None;
    }
    let _ = write!(std::io::stderr(), "{error}");
    Some(
        words
            .iter()
            .find_map(|word| Agent::named(word))
            .map_or(ExitCode::FAILURE, |agent| run(agent, Hook::WAIT)),
    )
}

pub(super) fn answer_inside(inside: Inside, agent: Agent, wait: u16) -> Answer {
    let deadline = Instant::now() + Duration::from_secs(wait.into());
    let (event, engine) =
        (HookEvent::parse(agent, &inside.input, &inside.directory), inside.sandbox.engine().clone());
    let caller = Caller::Inside { sandbox: inside.sandbox, restored: inside.restored };
    super::inside::printing(
        event.reply(&in_time(&event, deadline, move |event| hook(&engine, event, &caller, deadline))),
    )
}

fn on_host(event: &HookEvent, deadline: Instant) -> Result<HookAnswer> {
    belay_base::sys::heap::grow_in_large_steps();
    // A mistake in the config file, such as in a key binding, must not stop the hook from saving.
    let engine = super::open_engine(&Config::load().unwrap_or_default())?;
    let recorder = Recorder::install(engine.host().span_database());
    // Ignore mistakes in the OpenTelemetry variables here. Other commands report them.
    let _ = super::trace::export_live(&engine, &recorder);
    let answer = hook(
        &engine,
        event,
        &Caller::Host { pid: agent_process(), launched_in: environment::launching_sandbox() },
        deadline,
    );
    // A failure to record spans is not worth a warning to the agent's user.
    let _ = recorder.flush();
    // Leave the catalog open, because closing it would cost three more disk syncs.
    std::mem::forget(engine);
    Ok(answer)
}

/// Runs `work` on a thread, and answers without it if it is late. A late thread ends when the process exits.
fn in_time(
    event: &HookEvent,
    deadline: Instant,
    work: impl FnOnce(&HookEvent) -> HookAnswer + Send + 'static,
) -> HookAnswer {
    let ((sender, answer), own) = (channel(), event.clone());
    let _ = std::thread::Builder::new().stack_size(8 << 20).spawn(move || sender.send(work(&own)));
    match answer.recv_timeout((deadline + GRACE).saturating_duration_since(Instant::now())) {
        Ok(answer) => answer,
        Err(RecvTimeoutError::Timeout) => event.unsaved("the checkpoint took too long"),
        Err(RecvTimeoutError::Disconnected) => {
            HookAnswer::Warn("the hook has a bug, and this step may be unsaved".to_owned())
        }
    }
}

/// Returns the agent's pid: the parent process, or the grandparent if the parent is a shell started for this hook.
fn agent_process() -> u32 {
    let parent = std::os::unix::process::parent_id();
    let words = processes::arguments_of(parent).unwrap_or_default();
    let words = || words.iter().skip(1).map(|word| word.as_encoded_bytes());
    let is_shell =
        words().any(|word| word.starts_with(b"-")) && words().any(|word| word.contains_str(" hook "));
    processes::parent_of(parent).filter(|_| is_shell).unwrap_or(parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn removal() -> HookEvent {
        let event = br#"{"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "rm -rf data"}}"#;
        HookEvent::parse(Agent::Claude, event, "/".as_ref())
    }

    #[test]
    fn a_panic_blocks_nothing() {
        let answer = in_time(&removal(), Instant::now() + Duration::from_secs(600), |_| panic!("on purpose"));
        assert!(matches!(answer, HookAnswer::Warn(_)), "{answer:?}");
    }

    #[test]
    fn work_that_never_ends_denies_a_destructive_command() {
        let answer = in_time(&removal(), Instant::now() - GRACE, |_| {
            loop {
                std::thread::park()
            }
        });
        assert!(matches!(answer, HookAnswer::Unsaved { is_denied: true, .. }), "{answer:?}");
    }
}
