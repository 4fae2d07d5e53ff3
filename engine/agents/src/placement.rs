//! Decides in which sandbox an agent is launched for a project, and what a new one is like.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belay_backends::info::info;
use belay_backends::machine::images::has_chosen_image;
use belay_backends::machine::mount::{Mount, PROJECT_MOUNT};
use belay_backends::machine::options::MachineOptions;
use belay_base::error::Result;
use belay_base::names::SandboxName;
use belay_engine::lookup::sandboxes_holding;
use belay_history::sandbox::{Engine, Sandbox, SandboxKind};

use crate::known::Agent;

/// The presets that let an agent in a new machine install packages.
pub const PACKAGE_PRESETS: [&str; 4] = ["@apt", "@pip", "@npm", "@cargo"];

/// What the user has said about the sandbox.
pub struct Wish<'a> {
    pub name: Option<&'a str>,
    pub kind: Option<SandboxKind>,
    /// Whether the user named the project's directory, so that a sandbox without it will not do.
    pub needs_project: bool,
    /// Whether the user gave network rules, so that a folder will not do.
    pub needs_isolation: bool,
}

pub enum Placement {
    Existing(Sandbox),
    /// The named sandbox exists, but is of another kind or does not hold the project.
    Unsuitable(Sandbox),
    New(SandboxName, SandboxKind),
}

/// Finds the sandbox for `project`, or says what to create. A machine or a container that has it is preferred.
/// `choose_kind` is called if there is none, and the user has not asked for a kind.
pub fn place_agent(
    engine: &Engine,
    project: &Path,
    wish: &Wish,
    choose_kind: impl FnOnce() -> Result<SandboxKind>,
) -> Result<Placement> {
    let (holders, all) = (sandboxes_holding(engine, project)?, engine.sandboxes()?);
    let holding = |kind| holders.iter().find(|sandbox| sandbox.kind() == kind);
    let known = match wish.name {
        Some(name) => all.iter().find(|sandbox| sandbox.name().as_str() == name),
        None => wish
            .kind
            .map_or_else(|| holding(SandboxKind::Machine).or(holding(SandboxKind::Container)), holding),
    };
    if let Some(sandbox) = known.cloned() {
        let suits = wish.kind.is_none_or(|kind| kind == sandbox.kind())
            && (!wish.needs_isolation || sandbox.capabilities().isolates_programs)
            && (!wish.needs_project || sandbox.place_of(project).is_some());
        return Ok(if suits { Placement::Existing(sandbox) } else { Placement::Unsuitable(sandbox) });
    }
    let kind = wish.kind.map_or_else(choose_kind, Ok)?;
    Ok(match (wish.name, holding(kind)) {
        (Some(name), _) => Placement::New(name.parse()?, kind),
        (None, Some(sandbox)) => Placement::Existing(sandbox.clone()),
        // The plain name is left for a folder sandbox of the same project.
        (None, None) if kind != SandboxKind::Folder => {
            Placement::New(engine.name_for(project, "-agent")?, kind)
        }
        (None, None) => Placement::New(engine.name_for(project, "")?, kind),
    })
}

/// Adds to `options` what a machine needs to run the agent `argv` on `project`.
pub fn machine_for_agent(
    engine: &Engine,
    mut options: MachineOptions,
    argv: &[OsString],
    project: &Path,
) -> Result<MachineOptions> {
    if !options.mounts.iter().any(is_project_mount) {
        options.mounts.insert(0, Mount::of_project(project));
    }
    // Known agents are installed from npm. A default image that the user chose gets no extra packages.
    if options.image.is_none() && Agent::of_command(argv).is_some() && !has_chosen_image(engine)? {
        options.packages.extend(["git", "npm"].map(str::to_owned));
    }
    Ok(options)
}

/// The sandbox's path for the host directory `project`. Falls back to the project mount, if there is one.
pub fn workdir(sandbox: &Sandbox, project: &Path) -> Result<Option<PathBuf>> {
    let has_project = info(sandbox)?.mounts.iter().any(is_project_mount);
    Ok(sandbox.place_of(project).or(has_project.then(|| PROJECT_MOUNT.into())))
}

fn is_project_mount(mount: &Mount) -> bool {
    mount.guest.as_bytes() == PROJECT_MOUNT.as_bytes()
}
