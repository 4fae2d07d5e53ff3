use belay_engine::{FolderOptions, MachineOptions, Result, Sandbox, SandboxInfo, SandboxState};
use belay_themes::Role;
use jiff::Timestamp;

use super::Session;
use super::args::{Create, SandboxCommand};
use crate::view::Row;
use crate::view::words::{self, age, count, duration};

pub(super) fn run(session: &Session, command: SandboxCommand) -> Result<()> {
    let console = &session.console;
    let report = |sandbox: &Sandbox, text: &dyn Fn(&SandboxInfo) -> String| {
        let info = sandbox.info()?;
        console.result(&info, || console.say(text(&info)));
        Ok(())
    };
    match command {
        SandboxCommand::Create(options) => create(session, options),
        SandboxCommand::Ls => list(session),
        SandboxCommand::Show(named) => show(session, &session.open(&named.name)?.info()?),
        SandboxCommand::Stop(named) => {
            let sandbox = session.find(&named.name)?;
            sandbox.stop()?;
            report(&sandbox, &|info| format!("{} is stopped at {}", info.name, info.head))
        }
        SandboxCommand::Start { sandbox, boot } => {
            let sandbox = session.find(&sandbox.name)?;
            sandbox.start(boot)?;
            report(&sandbox, &|info| format!("{} is running, from {}", info.name, info.head))
        }
        SandboxCommand::Relocate { name, path } => {
            let sandbox = session.find(&name)?.relocate(&path)?;
            report(&sandbox, &|info| format!("{} tracks {}", info.name, words::place(info)))
        }
        SandboxCommand::Rm { sandbox, consent } => {
            let sandbox = session.find(&sandbox.name)?;
            let info = sandbox.info()?;
            console.confirm(consent, &format!("remove {}", info.name), || {
                let fate = info.path.as_ref().map_or_else(
                    || "its disk and processes go with it".to_owned(),
                    |path| format!("{path} stays as it is"),
                );
                let question = format!(
                    "Remove {} and its {}?",
                    info.name,
                    count(info.checkpoints as usize, "checkpoint")
                );
                vec![Row::plain(question), Row::plain(format!("  {fate}; this cannot be undone"))]
            })?;
            let before = session.engine.store_bytes()?;
            sandbox.remove()?;
            let freed = before.saturating_sub(session.engine.store_bytes()?);
            let result = serde_json::json!({"name": info.name, "removed": true, "freed_bytes": freed});
            console.result(&result, || {
                console.say(format!("{} is removed, which freed {}", info.name, words::size(freed)))
            });
            Ok(())
        }
    }
}

fn create(session: &Session, create: Create) -> Result<()> {
    let (console, started, name) = (&session.console, std::time::Instant::now(), create.name.parse()?);
    let sandbox = match &create.folder {
        Some(path) => {
            let mut options = FolderOptions::default();
            (options.exclude, options.include) = (create.exclude, create.include);
            session.engine.create_folder(&name, path, &options)?
        }
        None => {
            let mut options = MachineOptions::default();
            options.memory_bytes = create.memory.unwrap_or(options.memory_bytes);
            options.disk_bytes = create.disk.unwrap_or(options.disk_bytes);
            (options.packages, options.cpus) = (create.packages, create.cpus);
            session.engine.create_machine(&name, &options)?
        }
    };
    sandbox.checkpoint_at(0)?.warnings.iter().for_each(|warning| console.warn(warning));
    let info = sandbox.info()?;
    console.result(&info, || {
        let took = duration(started.elapsed().as_millis() as f64);
        console.say(format!("{} {name} ({}) created in {took}", info.kind, words::place(&info)));
        console.aside(format!("run something with `belay exec {name} -- CMD`, and watch with `belay`"));
    });
    Ok(())
}

fn list(session: &Session) -> Result<()> {
    let console = &session.console;
    let infos = session.engine.sandboxes()?.iter().map(Sandbox::info).collect::<Result<Vec<_>>>()?;
    infos.iter().for_each(|info| note_crash(session, info));
    console.result(&infos, || {
        if infos.is_empty() {
            return console
                .say("no sandboxes yet; create one with `belay sandbox create NAME`, or try `belay demo`");
        }
        let row = |info: &SandboxInfo| {
            let saved = format!("{} ago", age(info.last_saved_at, Timestamp::now()));
            [
                info.name.to_string(),
                info.kind.to_string(),
                info.state.to_string(),
                info.head.to_string(),
                saved,
                words::place(info),
            ]
            .map(Row::plain)
        };
        console.table(["NAME", "KIND", "STATE", "HEAD", "SAVED", ""], infos.iter().map(row));
    });
    Ok(())
}

fn show(session: &Session, info: &SandboxInfo) -> Result<()> {
    let console = &session.console;
    note_crash(session, info);
    let fields = [
        ("name", info.name.to_string()),
        ("kind", info.kind.to_string()),
        ("state", info.state.to_string()),
        (if info.path.is_some() { "path" } else { "runs on" }, words::place(info)),
        ("head", info.head.to_string()),
        (
            "history",
            format!(
                "{}, the last {} ago",
                count(info.checkpoints as usize, "checkpoint"),
                age(info.last_saved_at, Timestamp::now())
            ),
        ),
    ];
    console.result(info, || {
        console.table(
            [""; 2],
            fields.map(|(name, value)| [Row::of(name, console.palette[Role::Dim]), Row::plain(value)]),
        )
    });
    Ok(())
}

fn note_crash(session: &Session, info: &SandboxInfo) {
    if info.state == SandboxState::Crashed {
        session.console.warn(&format!(
            "{} ended without being saved; the next command that uses it resumes it from {}",
            info.name, info.head
        ));
    }
}
