//! `belay agent run`: finds or makes the sandbox, and starts the agent there.

use std::io::IsTerminal;
use std::path::Path;

use belay_agents::known::Agent;
use belay_agents::launch::{awaited_approval, launch};
use belay_agents::placement::{PACKAGE_PRESETS, Placement, Wish, machine_for_agent, place_agent};
use belay_agents::sign_in::obstacles;
use belay_agents::silence::has_heard_from;
use belay_backends::container::create::create_container;
use belay_backends::folder::create_folder;
use belay_backends::info::info;
use belay_backends::machine::create::create_machine;
use belay_backends::machine::readiness::readiness;
use belay_backends::network_rules::allow;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::SandboxName;
use belay_base::sys::abilities::Ability;
use belay_dashboard as dashboard;
use belay_environment as environment;
use belay_history::sandbox::{Sandbox, SandboxKind};
use belay_view::Row;
use belay_view::words::place;

use super::args::{AgentRun, Machine};
use super::console::is_interactive;
use super::{Session, exec, secret, setup};

/// Runs `belay agent run`, and returns the exit code.
pub(super) fn run(session: &Session, args: &AgentRun) -> Result<u8> {
    let (console, env) = (&session.console, exec::variables(&args.env)?);
    let project = match &args.folder {
        Some(path) => path.canonicalize().doing(format_args!("find {}", path.display()))?,
        None => environment::current_directory()?,
    };
    let secrets = args.secrets.read()?;
    let (sandbox, agent) =
        (secret::add_all(choose(session, args, &project)?, &secrets)?, Agent::of_command(&args.command));
    let mut profile = environment::profile()?;
    profile.variables.extend(env.clone());
    let obstacles =
        sandbox.capabilities().isolates_programs.then(|| obstacles(Some(&sandbox), &args.command, &profile));
    let real = secret::ask_for_real(session, args.sign_in, args.consent, &obstacles.unwrap_or_default())?;
    let exec = launch(&sandbox, &args.command, &project, &profile, env, real)?;
    let approval = agent.map(|agent| awaited_approval(&sandbox, agent)).transpose()?.flatten();
    let started = jiff::Timestamp::now();
    let warn_if_silent = || {
        let silent = agent.filter(|agent| has_heard_from(&sandbox, *agent, started) == Ok(false));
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

fn choose(session: &Session, args: &AgentRun, project: &Path) -> Result<Sandbox> {
    let network = Machine {
        allow: args.machine.allow.clone(),
        publish: args.machine.publish.clone(),
        ..Machine::default()
    };
    let asked = match args.folder {
        Some(_) => Some(SandboxKind::Folder),
        None if args.container => Some(SandboxKind::Container),
        None => (args.in_machine || args.machine != network).then_some(SandboxKind::Machine),
    };
    let (needs_project, needs_isolation) = (
        args.folder.is_some() || args.container,
        network != Machine::default() || !args.secrets.secret.is_empty() || args.secrets.ssh_agent,
    );
    let wish = Wish { name: args.name.as_deref(), kind: asked, needs_project, needs_isolation };
    match place_agent(&session.engine, project, &wish, || {
        if network != Machine::default() { Ok(SandboxKind::Machine) } else { recommend(session, args) }
    })? {
        Placement::Existing(sandbox) => reuse(session, args, &sandbox).map(|()| sandbox),
        Placement::Unsuitable(sandbox) => {
            let message =
                format!("{} is already a {} ({})", sandbox.name(), sandbox.kind(), place(&info(&sandbox)?));
            Err(Error::new(ErrorKind::NameTaken, message).with_hint("choose another --name"))
        }
        Placement::New(name, kind) => create(session, args, &name, kind, project),
    }
}

fn recommend(session: &Session, args: &AgentRun) -> Result<SandboxKind> {
    let Err(why) = readiness(session.engine.host()).kvm else { return Ok(SandboxKind::Machine) };
    let Err(no_container) = belay_backends::container::readiness::probe(&session.engine) else {
        return Ok(SandboxKind::Container);
    };
    if !Ability::Machines.is_here() {
        return offer_folder(session, args, &no_container);
    }
    let problem =
        format!("A machine would be emulated here, and several times slower: {why}. And {no_container}.");
    if args.consent.yes || !std::io::stdin().is_terminal() {
        return Err(Error::new(
            ErrorKind::NotConfirmed,
            format!("a machine would be emulated, and {no_container}"),
        )
        .with_hint(
            "see `belay doctor`; or pass `--folder .` for native speed without isolation, or --machine",
        ));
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

/// An agent never runs unconfined unless the user has chosen that.
fn offer_folder(session: &Session, args: &AgentRun, no_container: &Error) -> Result<SandboxKind> {
    let question = [
        "Nothing can isolate an agent here. This folder is saved, and the agent can reach all that you can.",
        "Run the agent in this folder?",
    ];
    if !args.consent.yes
        && std::io::stdin().is_terminal()
        && session.console.ask(question.map(Row::plain).into(), true)?
    {
        return Ok(SandboxKind::Folder);
    }
    Err(Error::new(ErrorKind::NotConfirmed, format!("nothing can isolate an agent here: {no_container}"))
        .with_hint("pass `--folder .` to run it without isolation"))
}

fn reuse(session: &Session, args: &AgentRun, sandbox: &Sandbox) -> Result<()> {
    let name = sandbox.name();
    args.machine.allow.iter().try_for_each(|host| allow(sandbox, host).map(drop))?;
    let only_rules = Machine { allow: args.machine.allow.clone(), ..Machine::default() };
    if args.machine != only_rules
        || args.sharing != Default::default()
        || !args.filters.exclude.is_empty()
        || !args.filters.include.is_empty()
    {
        session.console.warn(&format!(
            "{name} exists and is used as it is, apart from --allow; another --name makes a new one"
        ));
    }
    Ok(())
}

fn create(
    session: &Session,
    args: &AgentRun,
    name: &SandboxName,
    kind: SandboxKind,
    project: &Path,
) -> Result<Sandbox> {
    let (console, engine) = (&session.console, &session.engine);
    let sandbox = match kind {
        SandboxKind::Machine => {
            let options =
                machine_for_agent(engine, args.machine.options(&args.filters)?, &args.command, project)?;
            setup::prepare(session, &options, args.consent)?;
            create_machine(engine, name, &options)?
        }
        SandboxKind::Container => {
            create_container(engine, name, &args.sharing.options(project, &args.filters, &args.machine)?)?
        }
        SandboxKind::Folder => create_folder(engine, name, project, &args.filters.options())?,
    };
    sandbox.checkpoint_at(CheckpointNumber::FIRST)?.warnings.iter().for_each(|warning| console.warn(warning));
    console.tell(Row::plain(format!("{kind} {name} ({}) created", place(&info(&sandbox)?))));
    if sandbox.capabilities().isolates_programs
        && !args.machine.allow.iter().any(|rule| rule.starts_with('@'))
    {
        offer_presets(session, args, &sandbox)?;
    }
    Ok(sandbox)
}

/// Asks whether the sandbox may reach the package registries. `-y` allows only hosts that the user named.
fn offer_presets(session: &Session, args: &AgentRun, sandbox: &Sandbox) -> Result<()> {
    // A container cannot install the system's packages.
    let presets = Vec::from_iter(
        PACKAGE_PRESETS
            .into_iter()
            .filter(|&preset| preset != "@apt" || sandbox.capabilities().saves_system_files),
    );
    let (console, listed) = (&session.console, presets.join(", "));
    let question = vec![Row::plain(format!("Let it install packages, from the hosts of {listed}?"))];
    if args.consent.yes || !is_interactive() || !console.ask(question, true)? {
        console.warn(&format!(
            "it cannot install packages until `belay sandbox allow {} PRESET`, with one of {listed}",
            sandbox.name()
        ));
        return Ok(());
    }
    for preset in presets {
        match allow(sandbox, preset) {
            Err(error) if error.kind() == ErrorKind::MissingTool => console.warn(&error.to_string()),
            outcome => drop(outcome?),
        }
    }
    Ok(())
}
