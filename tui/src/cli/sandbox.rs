//! The `sandbox` and `fork` commands.

use std::path::{Path, PathBuf};

use belay_backends::container::create::{ContainerOptions, create_container};
use belay_backends::container::spec::Share;
use belay_backends::folder::create_folder;
use belay_backends::info::SandboxInfo;
use belay_backends::machine::create::create_machine;
use belay_backends::machine::mount::Mount;
use belay_backends::machine::options::MachineOptions;
use belay_backends::network_rules::{allow, deny};
use belay_backends::settings;
use belay_backends::supervised::control;
use belay_backends::supervised::control::stop;
use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_catalog::contacts::Contact;
use belay_engine::lookup::relocate;
use belay_history::host::DriverKind;
use belay_history::removal::remove_sandbox;
use belay_history::sandbox::{Sandbox, SandboxState};
use belay_history::tracked::FolderOptions;
use belay_history::watch_link::Watched;
use belay_net::policy::Rule;
use belay_net::publish::Publish;
use belay_themes::Role;
use belay_view::words::{age, count, duration};
use belay_view::{Row, words};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::Session;
use super::args::{Create, Driver, Filters, Fork, Machine, Reach, SandboxCommand, Sharing};

const LISTED_CONTACTS: usize = 10;
const LISTED_PATHS: usize = 10;

pub(super) fn run(session: &Session, command: SandboxCommand) -> Result<()> {
    let console = &session.console;
    let report = |sandbox: &Sandbox, text: &dyn Fn(&SandboxInfo) -> String| {
        let info = belay_backends::info::info(sandbox)?;
        console.result(&info, || console.say(text(&info)));
        Ok(())
    };
    match command {
        SandboxCommand::Create(options) => create(session, *options),
        SandboxCommand::Ls => list(session),
        SandboxCommand::Retain(wanted) => super::retention::retain(session, &wanted),
        SandboxCommand::Show(named) => show(session, &session.open(&named.name)?),
        SandboxCommand::Allow(reach) => set_rules(session, &reach, allow),
        SandboxCommand::Deny(reach) => set_rules(session, &reach, deny),
        SandboxCommand::Publish { operands } => {
            let (of, mut operands) = session.split(&operands, 1)?;
            let port: Publish = operands.text("HOSTPORT:PORT")?.parse()?;
            settings::publish(&of.sandbox, port)?;
            report(&of.sandbox, &|info| {
                format!("port {} of {} is at 127.0.0.1:{}", port.port, info.name, port.host_port)
            })
        }
        SandboxCommand::Unpublish { operands } => {
            let (of, mut operands) = session.split(&operands, 1)?;
            let port = operands.text("HOSTPORT")?.parse::<Publish>()?.host_port;
            settings::unpublish(&of.sandbox, port)?;
            report(&of.sandbox, &|info| format!("127.0.0.1:{port} no longer leads to {}", info.name))
        }
        SandboxCommand::Set(set) => {
            let sandbox = session.find(&set.sandbox.name)?;
            let variables = super::exec::variables(&set.env)?;
            if variables.len() < set.env.len() {
                return Err(Error::usage("a variable that is given without a value is not set")
                    .with_hint("write --env NAME=VALUE"));
            }
            settings::set(&sandbox, &variables, &set.unset, set.workdir.as_ref().map(AsRef::as_ref))?;
            report(&sandbox, &|info| format!("later commands in {} start that way", info.name))
        }
        SandboxCommand::Stop(named) => {
            let sandbox = session.find(&named.name)?;
            stop(&sandbox)?;
            report(&sandbox, &|info| format!("{} is stopped at {}", info.name, info.head))
        }
        SandboxCommand::Start { sandbox, boot } => {
            let sandbox = session.find(&sandbox.name)?;
            control::start(&sandbox, boot)?;
            report(&sandbox, &|info| format!("{} is running, from {}", info.name, info.head))
        }
        SandboxCommand::Relocate { operands } => {
            let (sandbox, path) = match &operands[..] {
                // Use `find` and not `open`: an interrupted rewind cannot be completed before the relocation.
                [name, path] => (session.find(&name.to_string_lossy())?, PathBuf::from(path)),
                _ => session
                    .split(&operands, 1)
                    .and_then(|(of, mut rest)| Ok((of.sandbox, rest.next("PATH")?.into())))?,
            };
            let sandbox = relocate(&sandbox, &path)?;
            report(&sandbox, &|info| format!("{} tracks {}", info.name, path.display()))
        }
        SandboxCommand::Rm { sandbox, consent } => {
            let sandbox = session.find(&sandbox.name)?;
            let info = belay_backends::info::info(&sandbox)?;
            // A container that cannot be read any more must still be removable.
            let unapplied = belay_engine::real_home::unapplied(&sandbox).unwrap_or_default();
            let loss = (!unapplied.is_empty()).then(|| {
                format!("never applied to the real home: {}", words::first_few(&unapplied, LISTED_PATHS))
            });
            console.confirm(consent, &format!("remove {}", info.name), || {
                let fate = match (&info.path, sandbox.private_copies()) {
                    (Some(path), Some(own)) if Path::new(path).starts_with(&own) => {
                        "its home, its processes and its copy of the project go with it".to_owned()
                    }
                    (Some(path), Some(_)) => {
                        format!("its home and its processes go with it, and {path} stays as it is")
                    }
                    (Some(path), _) => {
                        format!("{path} stays as it is, and an agent or shell in its terminal ends")
                    }
                    (_, Some(_)) => {
                        "its disk, its processes and its copies of the mounts go with it".to_owned()
                    }
                    _ if info.mounts.is_empty() => "its disk and processes go with it".to_owned(),
                    _ => "its disk and processes go with it, and the folders that it mounts stay".to_owned(),
                };
                let question = format!(
                    "Remove {} and its {}?",
                    info.name,
                    count(info.checkpoints as usize, "checkpoint")
                );
                let loss =
                    loss.iter().map(|text| Row::of(format!("  {text}"), console.palette[Role::Warning]));
                [Row::plain(question), Row::plain(format!("  {fate}; this cannot be undone"))]
                    .into_iter()
                    .chain(loss)
                    .collect()
            })?;
            let ((), freed) = session.freeing(|| remove_sandbox(&sandbox))?;
            loss.iter().filter(|_| consent.yes).for_each(|text| console.warn(text));
            let unapplied = Vec::from_iter(unapplied.iter().map(ToString::to_string));
            let result = serde_json::json!({"name": info.name, "removed": true, "freed_bytes": freed, "unapplied": unapplied});
            console.result(&result, || {
                console.say(format!("{} is removed, which freed {}", info.name, words::size(freed)))
            });
            Ok(())
        }
    }
}

impl Filters {
    pub(super) fn options(&self) -> FolderOptions {
        let mut options = FolderOptions::default();
        (options.exclude, options.include) = (self.exclude.clone(), self.include.clone());
        options
    }
}

impl Sharing {
    /// `network` has no flags but those for the network.
    pub(super) fn options(
        &self,
        project: &Path,
        filters: &Filters,
        network: &Machine,
    ) -> Result<ContainerOptions> {
        let MachineOptions { allow, publish, filters, .. } = network.options(filters)?;
        let shares = self.share.iter().map(|text| Share::parse(text)).collect();
        Ok(ContainerOptions {
            project: project.to_owned(),
            filters,
            shares,
            hide: self.hide.clone(),
            gpu: self.gpu,
            allow,
            publish,
        })
    }
}

impl Machine {
    pub(super) fn options(&self, filters: &Filters) -> Result<MachineOptions> {
        let mut options = MachineOptions::default();
        options.memory_bytes = self.memory.unwrap_or(options.memory_bytes);
        options.disk_bytes = self.disk.unwrap_or(options.disk_bytes);
        (options.packages, options.cpus) = (self.packages.clone(), self.cpus);
        (options.image, options.allow, options.filters) =
            (self.image.clone(), self.allow.clone(), filters.options());
        options.driver = match self.driver {
            Some(Driver::Kvm) => Some(DriverKind::Kvm),
            Some(Driver::Qemu) => Some(DriverKind::Qemu),
            Some(Driver::Auto) | None => None,
        };
        options.mounts = self.mount.iter().map(|text| Mount::parse(text)).collect::<Result<_>>()?;
        options.publish = self.publish.iter().map(|text| text.parse()).collect::<Result<_>>()?;
        Ok(options)
    }
}

fn create(session: &Session, create: Create) -> Result<()> {
    let (console, started, name) = (&session.console, std::time::Instant::now(), create.name.parse()?);
    let secrets = create.secrets.read()?;
    let sandbox = match (&create.folder, &create.container) {
        (Some(path), _) => create_folder(&session.engine, &name, path, &create.filters.options())?,
        (_, Some(path)) => create_container(
            &session.engine,
            &name,
            &create.sharing.options(path, &create.filters, &create.machine)?,
        )?,
        _ => create_machine(&session.engine, &name, &create.machine.options(&create.filters)?)?,
    };
    let sandbox = super::secret::add_all(sandbox, &secrets)?;
    sandbox.checkpoint_at(CheckpointNumber::FIRST)?.warnings.iter().for_each(|warning| console.warn(warning));
    let info = belay_backends::info::info(&sandbox)?;
    console.result(&info, || {
        let took = duration(started.elapsed().as_millis() as f64);
        console.say(format!("{} {name} ({}) created in {took}", info.kind, words::place(&info)));
        ties(&info).into_iter().for_each(|(name, text)| console.aside(format!("{name} {text}")));
        console.aside(format!("run something with `belay exec {name} -- CMD`, and watch with `belay`"));
    });
    Ok(())
}

pub(super) fn fork(session: &Session, fork: &Fork) -> Result<()> {
    let (console, started) = (&session.console, std::time::Instant::now());
    let (of, mut operands) = session.split(&fork.operands, 1)?;
    let (original, name) = (of.sandbox, operands.text("NEW")?.parse()?);
    let from = original.resolve_moment(&fork.from, &TimeZone::system())?;
    let ports = fork.publish.iter().map(|text| text.parse()).collect::<Result<Vec<Publish>>>()?;
    ports.iter().try_for_each(|port| original.access().and_then(|_| port.listen()).map(drop))?;
    let sandbox = belay_engine::fork::fork(&original, &name, from, fork.folder.as_deref())?;
    ports.iter().try_for_each(|&port| settings::publish(&sandbox, port))?;
    let (info, origin) = (
        belay_backends::info::info(&sandbox)?,
        sandbox.checkpoint_at(CheckpointNumber::FIRST)?.label.unwrap_or_default(),
    );
    console.result(&info, || {
        let took = duration(started.elapsed().as_millis() as f64);
        console.say(format!("{} {name} ({}), a {origin}, created in {took}", info.kind, words::place(&info)));
        ties(&info).into_iter().for_each(|(name, text)| console.aside(format!("{name} {text}")));
    });
    Ok(())
}

fn set_rules(session: &Session, reach: &Reach, set: fn(&Sandbox, &str) -> Result<Vec<Rule>>) -> Result<()> {
    let (of, mut operands) = session.split(&reach.operands, 1)?;
    let (rules, info) =
        (set(&of.sandbox, &operands.text("HOST")?)?, belay_backends::info::info(&of.sandbox)?);
    let verb = if rules.iter().all(|rule| rule.allowed) { "may" } else { "may not" };
    session
        .console
        .result(&info, || session.console.say(format!("{} {verb} reach {}", info.name, targets(&rules))));
    Ok(())
}

fn targets<'a>(rules: impl IntoIterator<Item = &'a Rule>) -> String {
    rules.into_iter().map(Rule::target).collect::<Vec<_>>().join(", ")
}

/// Lists a sandbox's mounts, shares, network rules and published ports, each as a label and a description.
pub(super) fn ties(info: &SandboxInfo) -> Vec<(&'static str, String)> {
    let mount = |mount: &Mount| {
        (
            "mounts",
            format!(
                "{} at {}{}",
                mount.host.display(),
                mount.guest,
                if mount.read_only { ", read-only" } else { "" }
            ),
        )
    };
    let rules = [("may reach", true), ("may not reach", false)]
        .map(|(name, allowed)| (name, targets(info.network.iter().filter(|rule| rule.allowed == allowed))));
    let ports = info
        .published
        .iter()
        .map(|port| ("publishes", format!("port {} on 127.0.0.1:{}", port.port, port.host_port)));
    let share = |share: &Share| {
        ("shares", format!("{}{}", share.path.display(), if share.read_only { ", read-only" } else { "" }))
    };
    info.mounts
        .iter()
        .map(mount)
        .chain(info.shares.iter().map(share))
        .chain(rules)
        .chain(ports)
        .chain(info.startup.env.iter().map(|(name, value)| ("sets", format!("{name}={value}"))))
        .chain(info.startup.workdir.iter().map(|path| ("starts in", path.display().to_string())))
        .chain([("secrets", info.secrets.join(", "))])
        .filter(|(_, text)| !text.is_empty())
        .collect()
}

fn list(session: &Session) -> Result<()> {
    let console = &session.console;
    let infos = belay_backends::info::infos(&session.engine.sandboxes()?)?;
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

fn show(session: &Session, sandbox: &Sandbox) -> Result<()> {
    let (console, info, contacts) =
        (&session.console, &belay_backends::info::info(sandbox)?, sandbox.contacts()?);
    note_crash(session, info);
    let mut fields = vec![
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
    // Measuring can fail if any sandbox is damaged. Show the other fields anyway.
    let own_bytes = belay_history::garbage::own_bytes(sandbox)
        .inspect_err(|error| console.warn(&format!("its space is unknown: {error}")))
        .ok();
    fields
        .extend(own_bytes.map(|bytes| ("space", format!("{} that nothing else needs", words::size(bytes)))));
    fields.push(("keeps", words::retention(info.retention)));
    let watched = match info.watched {
        Watched::Nothing => "no",
        Watched::Mounts if info.path.is_some() => "its project",
        Watched::Mounts => "its mounts",
        _ => "yes",
    };
    fields.push((
        "watched",
        [watched].into_iter().chain(info.watch_problem.as_deref()).collect::<Vec<_>>().join("; "),
    ));
    fields.extend(info.image.clone().map(|image| ("image", image)));
    fields.extend(ties(info));
    if info.capabilities.isolates_programs && !info.network.iter().any(|rule| rule.allowed) {
        fields.push(("network", format!("closed; open it with `belay sandbox allow {} HOST`", info.name)));
    }
    let contact = |contact: &Contact| {
        let when = format!(
            "{}, the last {} ago",
            count(contact.count as usize, "time"),
            age(contact.last_at, Timestamp::now())
        );
        let why = contact.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        (
            if contact.allowed { "reached" } else { "was refused" },
            format!("{}:{} {when}{why}", contact.host, contact.port),
        )
    };
    fields.extend(contacts.iter().take(LISTED_CONTACTS).map(contact));
    #[derive(serde::Serialize)]
    struct Shown<'a> {
        #[serde(flatten)]
        info: &'a SandboxInfo,
        contacts: &'a [Contact],
        own_bytes: Option<u64>,
    }
    console.result(&Shown { info, contacts: &contacts, own_bytes }, || {
        console.table(
            [""; 2],
            fields
                .into_iter()
                .map(|(name, value)| [Row::of(name, console.palette[Role::Dim]), Row::plain(value)]),
        )
    });
    Ok(())
}

fn note_crash(session: &Session, info: &SandboxInfo) {
    if info.state == SandboxState::Crashed && !info.capabilities.saves_processes {
        session.console.warn(&format!(
            "{} ended unexpectedly; its files are kept, and the next command that uses it starts it again",
            info.name
        ));
    } else if info.state == SandboxState::Crashed {
        session.console.warn(&format!(
            "{} ended without being saved; the next command that uses it resumes it from {}",
            info.name, info.head
        ));
    }
}
