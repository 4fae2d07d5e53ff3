//! `belay hook AGENT`. It answers in time and with exit code 0, whatever goes wrong: agents take other codes
//! for a refusal, and run the command unsaved once they have waited long enough.

use std::io::{IsTerminal, Read, Write};
use std::process::ExitCode;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use belay_engine::{Agent, Answer, Caller, Engine, HookAnswer, HookEvent, Inside, Result};
use belay_tracing::Recorder;
use bstr::ByteSlice;

use super::args::Hook;
use crate::config::Config;
use crate::environment;

const MAX_EVENT: u64 = 64 << 20;
/// Beyond the deadline, for recording that it has passed.
const GRACE: Duration = Duration::from_secs(2);

pub(super) fn run(agent: Agent, wait: u16) -> ExitCode {
    let (deadline, mut input) = (Instant::now() + Duration::from_secs(wait.into()), Vec::new());
    if std::io::stdin().is_terminal() {
        eprintln!("{agent} calls this with an event; `belay hook install {}` sets that up", agent.name());
        return super::USAGE_ERROR.into();
    }
    // What could be read counts as an event that is cut short.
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
    // Where belay saves nothing, its trouble is not the agent's.
    if matches!(answer, HookAnswer::Unsaved { .. }) && is_outside() {
        answer = HookAnswer::Pass;
    }
    // An agent that has stopped listening needs no answer.
    let _ = std::io::stdout().write_all(event.reply(&answer).as_bytes());
    ExitCode::SUCCESS
}

/// For a call that does not parse. `None` if it is no agent's.
pub(super) fn despite(error: &clap::Error) -> Option<ExitCode> {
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
        event.reply(&in_time(&event, deadline, move |event| engine.hook(event, &caller, deadline))),
    )
}

fn on_host(event: &HookEvent, deadline: Instant) -> Result<HookAnswer> {
    // glibc would grow each thread's heap a page at a time, with a system call for each.
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes two integers, and only tunes the allocator.
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, 16 << 20)
    };
    // A typo in the keys is no reason to stop saving.
    let engine = Engine::open(environment::host(&Config::load().unwrap_or_default())?)?;
    let recorder = Recorder::install(engine.host().span_database());
    // Other commands say what is wrong with the variables.
    let _ = super::trace::export_live(&engine, &recorder);
    let answer = engine.hook(
        event,
        &Caller::Host { pid: agent_process(), launched_in: environment::launching_sandbox() },
        deadline,
    );
    // Spans are not worth troubling the agent's user for.
    let _ = recorder.flush();
    // Closing the catalog would sync it three times more.
    std::mem::forget(engine);
    Ok(answer)
}

/// Work that is late is left behind, to end with the process.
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

/// The parent, unless that is only the shell that was started for this hook.
fn agent_process() -> u32 {
    let parent = std::os::unix::process::parent_id();
    let read = |file: &str| std::fs::read(format!("/proc/{parent}/{file}")).ok();
    let grandparent = || {
        read("cmdline").filter(|words| words.contains_str("\0-") && words.contains_str(" hook "))?;
        read("status")?
            .lines()
            .find_map(|line| line.strip_prefix(b"PPid:")?.to_str().ok()?.trim().parse().ok())
    };
    grandparent().unwrap_or(parent)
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
