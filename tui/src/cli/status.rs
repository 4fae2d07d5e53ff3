//! `belay status`: whether work here can be undone, and why not.

use std::path::Path;

use belay_agents::known::Agent;
use belay_agents::settings::HookState;
use belay_agents::silence::silent_agents;
use belay_backends::info::SandboxInfo;
use belay_base::error::{ErrorKind, Result};
use belay_environment as environment;
use belay_history::sandbox::{Sandbox, SandboxState};
use belay_history::watch_link::Watched;
use belay_themes::Role;
use belay_undo::steps::{SessionInfo, list_steps};
use belay_view::Row;
use belay_view::words::{age, count, place, size};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::{Session, step};

const LISTED: usize = 5;

#[derive(Serialize)]
struct Hooks {
    agent: Agent,
    state: HookState,
}

pub(super) fn run(session: &Session, name: &str) -> Result<()> {
    let console = &session.console;
    let sandbox = match session.open(name) {
        Err(error) if error.kind() == ErrorKind::UnknownSandbox && name == "." => {
            let problem = format!("{error}; `belay init` tracks this folder");
            console.result(&json!({"protected": false, "problems": [problem], "sandbox": null}), || {
                console.line(Row::of("✗ not protected: ", console.palette[Role::Error]).text(&problem));
            });
            return Ok(());
        }
        found => found?,
    };
    let (info, steps) = (belay_backends::info::info(&sandbox)?, list_steps(&sandbox, &sandbox.timeline()?)?);
    let hooks = sandbox.host_root().map(hooks_of).transpose()?.unwrap_or_default();
    let (is_protected, problems) = judge(&sandbox, &info, &hooks)?;
    let (mut sessions, last) = (SessionInfo::of(&steps), &steps[steps.len().saturating_sub(LISTED)..]);
    sessions.truncate(LISTED);
    let (used, limit, free) =
        (session.engine.store_bytes()?, session.engine.host().limits.max_bytes, session.engine.free_bytes()?);
    let value = json!({
        "protected": is_protected, "problems": problems, "sandbox": info, "hooks": hooks, "sessions": sessions, "steps": last,
        "store_bytes": used, "max_store_bytes": limit, "free_bytes": free,
    });
    console.result(&value, || {
        let (mark, verdict, role) = if is_protected {
            ("✓", "protected", Role::Added)
        } else {
            ("✗", "not protected", Role::Error)
        };
        let heading = Row::of(format!("{mark} {} is {verdict}", info.name), console.palette[role]);
        console.line(heading.and(format!("  {}, {}", info.kind, place(&info)), console.palette[Role::Dim]));
        problems.iter().for_each(|problem| {
            console.line(Row::of(format!("  {problem}"), console.palette[Role::Warning]))
        });
        let now = Timestamp::now();
        let hooked = Vec::from_iter(
            hooks.iter().filter(|own| own.state >= HookState::Outdated).map(|own| own.agent.to_string()),
        );
        let mut fields = vec![(
            "saved",
            format!(
                "{}, the last {} ago",
                count(info.checkpoints, "checkpoint"),
                age(info.last_saved_at, now)
            ),
        )];
        fields.push(("watched", if info.watched == Watched::Nothing { "no" } else { "yes" }.to_owned()));
        fields.extend(
            sandbox
                .host_root()
                .map(|_| ("hooks", if hooked.is_empty() { "none".to_owned() } else { hooked.join(", ") })),
        );
        fields.extend(sessions.iter().map(|own| {
            (
                "session",
                format!(
                    "{} {}: {}, the last {} ago",
                    own.actor,
                    own.session,
                    count(own.steps, "step"),
                    age(own.last_at, now)
                ),
            )
        }));
        fields.push((
            "space",
            format!(
                "the store takes {} of {}, and its disk has {} free",
                size(used),
                size(limit),
                size(free)
            ),
        ));
        console.table(
            [""; 2],
            fields.into_iter().map(|(name, text)| {
                [Row::of(format!("  {name}"), console.palette[Role::Dim]), Row::plain(text)]
            }),
        );
        if !last.is_empty() {
            console.say("");
            step::table(console, last);
        }
    });
    Ok(())
}

/// Returns the hook state of each agent that the user has. Hooks count in either the project's or the user's settings.
fn hooks_of(root: &Path) -> Result<Vec<Hooks>> {
    let profile = environment::profile()?;
    let hooks = |&agent: &Agent| {
        let state = agent
            .hook_state(&agent.user_directory(&profile))
            .max(agent.hook_state(&agent.project_directory(root)));
        (state != HookState::Missing || agent.is_present(&profile)).then_some(Hooks { agent, state })
    };
    Ok(Agent::ALL.iter().filter_map(hooks).collect())
}

/// Returns whether the sandbox's changes are saved automatically, and a list of the problems found.
fn judge(sandbox: &Sandbox, info: &SandboxInfo, hooks: &[Hooks]) -> Result<(bool, Vec<String>)> {
    let name = &info.name;
    if let Err(is_mirror) = sandbox.check_owned() {
        return Ok((false, vec![is_mirror.to_string()]));
    }
    let mut silent = silent_agents(sandbox)?;
    silent.retain(|agent| hooks.iter().any(|own| own.agent == *agent && own.state >= HookState::Outdated));
    let is_saved = info.capabilities.has_supervisor
        || info.watched != Watched::Nothing
        || hooks.iter().any(|own| own.state >= HookState::Outdated);
    let unwritable = sandbox.engine().store.check_writable().err().map(|error| error.to_string());
    let is_full = sandbox.engine().store_bytes()? >= sandbox.engine().host().limits.max_bytes;
    let obstacles = [
        (info.state == SandboxState::Missing).then(|| {
            format!("its folder is gone; `belay sandbox relocate {name} PATH` says where it is now")
        }),
        unwritable,
        is_full.then(|| {
            "the store is at its limit; `belay prune` frees space, or raise store.max_size".to_owned()
        }),
        (!is_saved)
            .then(|| "no agent is hooked and nothing is watched; `belay init` sets both up".to_owned()),
    ];
    let mut problems = Vec::from_iter(obstacles.into_iter().flatten());
    let is_protected = problems.is_empty() && (silent.is_empty() || info.watched != Watched::Nothing);
    problems.extend(silent.into_iter().map(Agent::silence));
    problems.extend(hooks.iter().filter_map(|Hooks { agent, state }| match state {
        HookState::Missing => Some(format!(
            "{agent} is not hooked, so its steps are not saved; `belay hook install {}` does that",
            agent.name()
        )),
        HookState::Disabled => {
            Some(format!("{agent} has its hooks turned off in its settings, so its steps are not saved"))
        }
        HookState::Outdated => Some(format!(
            "{agent} has the hooks of an earlier belay, which miss some tools; `belay hook install {}` renews them",
            agent.name()
        )),
        HookState::Installed => None,
    }));
    problems.extend(info.watch_problem.clone());
    problems.extend(sandbox.checkpoint_at(info.head.number())?.warnings);
    Ok((is_protected, problems))
}
