//! The `init` and `hook install` commands, which track a folder and add belay's hooks to agents' settings.

use belay_agents::known::Agent;
use belay_agents::settings::Installed;
use belay_base::error::{Context, Result};
use belay_engine::lookup::sandbox_of;
use belay_engine::watching::track;
use belay_environment as environment;
use belay_history::view::Moment;
use belay_themes::Role;
use belay_view::words::{count, size};
use belay_view::{Row, preview};

use super::Session;
use super::args::{Consent, HookCommand};
use super::console::Console;

pub(super) fn hooks(console: &Console, command: &HookCommand) -> Result<()> {
    let (HookCommand::Install(settings) | HookCommand::Remove(settings)) = command;
    let agent = settings.agent;
    let directory = match &settings.project {
        Some(project) => agent
            .project_directory(&project.canonicalize().doing(format_args!("find {}", project.display()))?),
        None => agent.user_directory(&environment::profile()?),
    };
    if matches!(command, HookCommand::Install(_)) {
        let file = agent.install_hooks(
            &directory,
            &belay_base::sys::processes::own_program(),
            &environment::profile()?,
        )?;
        console.result(&file, || describe(console, &file));
        return Ok(());
    }
    let files = agent.remove_hooks(&directory)?;
    let changed: Vec<&Installed> = files.iter().filter(|file| file.changed).collect();
    if settings.project.is_some() && !changed.is_empty() {
        // Remove the directories of the settings only if they are empty.
        let file = agent.hooks_file(&directory);
        file.ancestors()
            .skip(1)
            .take_while(|own| own.starts_with(&directory))
            .for_each(|own| _ = std::fs::remove_dir(own));
    }
    console.result(changed.first().unwrap_or(&&files[0]), || {
        changed.iter().for_each(|file| console.say(format!("belay is out of {}", file.path.display())));
        changed
            .is_empty()
            .then(|| console.say(format!("{} has no hooks of belay's", files[0].path.display())));
    });
    Ok(())
}

fn describe(console: &Console, file: &Installed) {
    let (agent, path) = (file.agent, file.path.display());
    console.say(format!(
        "{agent} {} belay's hooks, in {path}",
        if file.changed { "now has" } else { "already has" }
    ));
    for step in file.warning.as_deref().into_iter().chain(agent.approval().filter(|_| file.changed)) {
        console.line(Row::plain("  ").and(step, console.palette[Role::Warning]));
    }
}

pub(super) fn init(session: &Session, consent: Consent) -> Result<()> {
    let (console, engine) = (&session.console, &session.engine);
    let (directory, profile) = (environment::current_directory()?, environment::profile()?);
    let known = sandbox_of(engine, &directory)?;
    let name = known
        .as_ref()
        .map_or_else(|| engine.name_for(&directory, ""), |sandbox| Ok(sandbox.name().clone()))?;
    let agents: Vec<Agent> = Agent::ALL.iter().copied().filter(|agent| agent.is_present(&profile)).collect();
    console.confirm(consent, &format!("track {}", directory.display()), || {
        let hook = |agent: &Agent| {
            Row::plain(format!(
                "  hooks {agent}, in {}",
                agent.hooks_file(&agent.user_directory(&profile)).display()
            ))
        };
        let store = Row::plain(format!(
            "  saves all of it after every change, also what git ignores, in {}",
            engine.host().store.display()
        ));
        [Row::plain(format!("Track {} as {name}?", directory.display()))]
            .into_iter()
            .chain(agents.iter().map(hook))
            .chain([store])
            .collect()
    })?;

    let sandbox = track(engine, &name, &directory)?;
    let info = belay_backends::info::info(&sandbox)?;
    let census = sandbox.files(Moment::Checkpoint(info.head.number()))?.census()?;
    let install = |agent: &Agent| {
        agent.install_hooks(&agent.user_directory(&profile), &engine.host().program, &profile)
    };
    let (installed, failed): (Vec<_>, Vec<_>) = agents.iter().map(install).partition(Result::is_ok);
    let installed: Vec<Installed> = installed.into_iter().flatten().collect();
    let failure = failed.into_iter().find_map(Result::err);
    if failure.is_none() || !console.is_json() {
        let mut result = serde_json::json!(info);
        (result["size"], result["hooks"]) = (serde_json::json!(census), serde_json::json!(installed));
        console.result(&result, || {
            console.say(format!(
                "{name} tracks {}: {}, {}",
                directory.display(),
                count(census.files as usize, "file"),
                size(census.bytes)
            ));
            console.aside(match preview::listed(&census.left_out) {
                Some(paths) => format!("left out: {paths}"),
                None => "nothing is left out; a .belayignore can name what should be".to_owned(),
            });
            installed.iter().for_each(|file| describe(console, file));
            if agents.is_empty() {
                console.say("no coding agent was found; `belay hook install AGENT` hooks one later");
            }
            console.aside("`belay` shows each step, and `belay undo` takes the last one back");
        });
    }
    failure.map_or(Ok(()), Err)
}
