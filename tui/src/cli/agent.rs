//! `belay agent run`: finds or makes the sandbox, and starts the agent there.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use belay_engine::{Agent, Context, Error, ErrorKind, Mount, PROJECT_MOUNT, Result, Sandbox, SandboxKind};

use super::args::{AgentRun, Machine};
use super::console::is_interactive;
use super::{Session, exec, setup};
use crate::view::Row;
use crate::view::words::place;
use crate::{dashboard, environment};

const PRESETS: [&str; 4] = ["@apt", "@pip", "@npm", "@cargo"];

/// Runs `belay agent run`, and returns the exit code.
pub(super) fn run(session: &Session, args: &AgentRun) -> Result<u8> {
    let (console, env) = (&session.console, exec::variables(&args.env)?);
    let project = match &args.folder {
        Some(path) => path.canonicalize().doing(format_args!("find {}", path.display()))?,
        None => environment::current_directory()?,
    };
    let (sandbox, agent) = (choose(session, args, &project)?, Agent::of_command(&args.command));
    let mut profile = environment::profile()?;
    profile.variables.extend(env.clone());
    let mut exec = sandbox.equip(&args.command, &profile)?;
    // `equip` saw these variables through the profile, so any value that it has set takes priority.
    let others: Vec<_> =
        env.into_iter().filter(|(name, _)| exec.env.iter().all(|(own, _)| own != name)).collect();
    exec.env.extend(others);
    (exec.workdir, exec.follow_rewinds) = (workdir(&sandbox, &project)?, true);
    let runs = sandbox.runs()?;
    let unheard =
        agent.filter(|agent| sandbox.folder().is_some() && runs.iter().all(|run| run.actor != agent.name()));
    let approval = unheard.and_then(Agent::approval);
    let started = jiff::Timestamp::now();
    let warn_if_silent = || {
        let silent = agent.filter(|agent| sandbox.has_heard_from(*agent, started) == Ok(false));
        silent.into_iter().for_each(|agent| console.warn(&agent.silence()));
    };
    if console.is_json() || !is_interactive() {
        approval.into_iter().for_each(|step| console.warn(step));
        let code = exec::run(session, &sandbox, exec)?;
        warn_if_silent();
        return Ok(code);
    }
    let name = sandbox.name();
    session.dashboard(dashboard::Start {
        sandbox: Some(name.clone()),
        greeting: approval.map(str::to_owned),
        agent: Some(exec),
        ..Default::default()
    })?;
    warn_if_silent();
    console.aside(format!("an agent that has not ended goes on in {name}; `belay` and then t shows it"));
    Ok(0)
}

/// Returns the sandbox's path for the host directory `project`. Falls back to the project mount, if there is one.
pub(super) fn workdir(sandbox: &Sandbox, project: &Path) -> Result<Option<PathBuf>> {
    let has_project =
        sandbox.info()?.mounts.iter().any(|mount| mount.guest.as_bytes() == PROJECT_MOUNT.as_bytes());
    Ok(sandbox.place_of(project).or(has_project.then(|| PROJECT_MOUNT.into())))
}

fn choose(session: &Session, args: &AgentRun, project: &Path) -> Result<Sandbox> {
    let has_flags = args.machine != Machine::default();
    let asked = match args.folder {
        Some(_) => Some(SandboxKind::Folder),
        None => (args.in_machine || has_flags).then_some(SandboxKind::Machine),
    };
    let (holders, all) = (session.engine.sandboxes_holding(project)?, session.engine.sandboxes()?);
    let holding = |kind| holders.iter().find(|sandbox| sandbox.kind() == kind);
    let known = match &args.name {
        Some(name) => all.iter().find(|sandbox| sandbox.name().as_str() == name),
        None => holding(asked.unwrap_or(SandboxKind::Machine)),
    };
    if let Some(sandbox) = known {
        return reuse(session, args, sandbox, asked, project);
    }
    let kind = asked.map_or_else(|| recommend(session, args), Ok)?;
    match holding(kind).filter(|_| args.name.is_none()) {
        Some(sandbox) => reuse(session, args, sandbox, asked, project),
        None => create(session, args, kind, project),
    }
}

fn recommend(session: &Session, args: &AgentRun) -> Result<SandboxKind> {
    let Err(why) = session.engine.host().readiness().kvm else { return Ok(SandboxKind::Machine) };
    let problem = format!("A machine would be emulated here, and several times slower: {why}.");
    if args.consent.yes {
        session.console.warn(&format!("{problem} The agent runs on the host, without isolation."));
        return Ok(SandboxKind::Folder);
    }
    if !std::io::stdin().is_terminal() {
        return Err(Error::new(
            ErrorKind::NotConfirmed,
            "a machine would be emulated, and there is no terminal to ask where to run",
        )
        .with_hint("pass `--folder .` for native speed without isolation (recommended), or --machine"));
    }
    let question = [
        &problem,
        "  yes  on the host, at native speed. This folder is saved, and nothing is isolated (recommended)",
        "  no   in the emulated machine. Packages and processes are saved too, and the host is out of reach",
        "Run the agent in this folder?",
    ];
    Ok(if session.console.ask(question.map(Row::plain).into(), true)? {
        SandboxKind::Folder
    } else {
        SandboxKind::Machine
    })
}

fn reuse(
    session: &Session,
    args: &AgentRun,
    sandbox: &Sandbox,
    asked: Option<SandboxKind>,
    project: &Path,
) -> Result<Sandbox> {
    let (name, kind) = (sandbox.name(), sandbox.kind());
    if asked.is_some_and(|asked| asked != kind)
        || (args.folder.is_some() && sandbox.place_of(project).is_none())
    {
        let message = format!("{name} is already a {kind} ({})", place(&sandbox.info()?));
        return Err(Error::new(ErrorKind::NameTaken, message).with_hint("choose another --name"));
    }
    args.machine.allow.iter().try_for_each(|host| sandbox.allow(host).map(drop))?;
    let only_rules = Machine { allow: args.machine.allow.clone(), ..Machine::default() };
    if args.machine != only_rules || !args.filters.exclude.is_empty() || !args.filters.include.is_empty() {
        session.console.warn(&format!(
            "{name} exists and is used as it is, apart from --allow; another --name makes a new one"
        ));
    }
    Ok(sandbox.clone())
}

fn create(session: &Session, args: &AgentRun, kind: SandboxKind, project: &Path) -> Result<Sandbox> {
    let (console, engine, is_machine) = (&session.console, &session.engine, kind == SandboxKind::Machine);
    let ending = if is_machine { "-agent" } else { "" };
    let name = args.name.as_ref().map_or_else(|| engine.name_for(project, ending), |name| name.parse())?;
    let sandbox = if is_machine {
        let mut options = args.machine.options(&args.filters)?;
        if options.mounts.iter().all(|mount| mount.guest.as_bytes() != PROJECT_MOUNT.as_bytes()) {
            options.mounts.insert(0, Mount::of_project(project));
        }
        // Known agents are installed from npm. A default image that the user chose gets no extra packages.
        if options.image.is_none()
            && Agent::of_command(&args.command).is_some()
            && !engine.has_chosen_image()?
        {
            options.packages.extend(["git", "npm"].map(str::to_owned));
        }
        setup::prepare(session, &options, args.consent)?;
        engine.create_machine(&name, &options)?
    } else {
        engine.create_folder(&name, project, &args.filters.options())?
    };
    sandbox.checkpoint_at(0)?.warnings.iter().for_each(|warning| console.warn(warning));
    console.tell(Row::plain(format!("{kind} {name} ({}) created", place(&sandbox.info()?))));
    if is_machine && !args.machine.allow.iter().any(|rule| rule.starts_with('@')) {
        offer_presets(session, args, &sandbox)?;
    }
    Ok(sandbox)
}

/// Asks whether the machine may reach the package registries. `-y` allows only hosts that the user named.
fn offer_presets(session: &Session, args: &AgentRun, sandbox: &Sandbox) -> Result<()> {
    let (console, listed) = (&session.console, PRESETS.join(", "));
    let question = vec![Row::plain(format!("Let it install packages, from the hosts of {listed}?"))];
    if args.consent.yes || !is_interactive() || !console.ask(question, true)? {
        console.warn(&format!(
            "it cannot install packages until `belay sandbox allow {} PRESET`, with one of {listed}",
            sandbox.name()
        ));
        return Ok(());
    }
    for preset in PRESETS {
        match sandbox.allow(preset) {
            Err(error) if error.kind() == ErrorKind::MissingTool => console.warn(&error.to_string()),
            outcome => drop(outcome?),
        }
    }
    Ok(())
}
