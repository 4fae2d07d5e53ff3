//! Describes a sandbox for listings.

use belay_base::error::{ErrorKind, Result};
use belay_base::names::{CheckpointId, SandboxName};
use belay_catalog::kinship::{Attempt, Mirror};
use belay_catalog::retention::Retention;
use belay_history::access::Startup;
use belay_history::sandbox::{Capabilities, Sandbox, SandboxKind, SandboxState};
use belay_history::watch_link::{Watched, watch_state};
use belay_net::policy::Rule;
use belay_net::publish::Publish;
use jiff::Timestamp;
use serde::Serialize;

use crate::container::spec::{ContainerSpec, Share};
use crate::machine::mount::Mount;
use crate::machine::spec::MachineSpec;
use crate::machine::state::{Hardware, MachineState};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SandboxInfo {
    pub name: SandboxName,
    pub kind: SandboxKind,
    #[serde(skip)]
    pub capabilities: Capabilities,
    pub state: SandboxState,
    pub driver: Option<&'static str>,
    pub head: CheckpointId,
    pub checkpoints: u64,
    pub last_saved_at: Timestamp,
    /// A folder's root, or a container's project.
    pub path: Option<String>,
    #[serde(flatten)]
    pub hardware: Option<Hardware>,
    /// Whether a machine's processor is emulated.
    pub emulated: Option<bool>,
    pub image: Option<String>,
    pub mounts: Vec<Mount>,
    /// What a container sees of the host besides its project, live.
    pub shares: Vec<Share>,
    /// What a machine or a container may and may not reach.
    pub network: Vec<Rule>,
    pub published: Vec<Publish>,
    /// What `belay sandbox set` has chosen, with credentials masked.
    #[serde(flatten)]
    pub startup: Startup,
    /// The names of its secrets.
    pub secrets: Vec<String>,
    pub watched: Watched,
    /// Why the watcher is slow or is not watching.
    pub watch_problem: Option<String>,
    pub retention: Retention,
    /// For a fork, the sandbox that it was forked from.
    pub origin: Option<SandboxName>,
    pub attempt: Option<Attempt>,
    pub mirror: Option<Mirror>,
}

/// Describes `sandboxes`, apart from those that another command removes meanwhile.
pub fn infos(sandboxes: &[Sandbox]) -> Result<Vec<SandboxInfo>> {
    let is_gone =
        |sandbox: &Sandbox| sandbox.current().is_err_and(|error| error.kind() == ErrorKind::UnknownSandbox);
    sandboxes
        .iter()
        .filter_map(|sandbox| Some(info(sandbox)).filter(|info| info.is_ok() || !is_gone(sandbox)))
        .collect()
}

pub fn info(sandbox: &Sandbox) -> Result<SandboxInfo> {
    let ((checkpoints, last_saved_at), head) =
        sandbox.read(|rows| Ok((rows.checkpoint_summary()?, rows.head()?)))?;
    let current = sandbox.current()?;
    let (mirror, machine) = (sandbox.mirror.as_deref().cloned(), MachineSpec::of(&current).ok());
    let state = if mirror.is_some() { SandboxState::Mirror } else { sandbox.backend.status(sandbox)? };
    let saved = machine.map(|_| MachineState::at(sandbox, head)).transpose()?;
    let (watched, watch_problem) = watch_state(sandbox, state)?;
    Ok(SandboxInfo {
        watched,
        watch_problem,
        retention: sandbox.retention()?,
        name: sandbox.name.clone(),
        kind: sandbox.kind(),
        capabilities: sandbox.capabilities(),
        state,
        driver: saved.as_ref().map(MachineState::driver),
        head: sandbox.name.checkpoint(head),
        checkpoints,
        last_saved_at,
        path: current
            .project()
            .filter(|_| mirror.is_none())
            .map(|project| project.root.path().display().to_string()),
        shares: ContainerSpec::of(&current).map(ContainerSpec::shares).unwrap_or_default(),
        hardware: machine.map(|spec| spec.hardware),
        emulated: saved.as_ref().map(MachineState::is_emulated),
        image: machine.map(|spec| spec.image.name.clone()),
        mounts: machine.iter().flat_map(|spec| &spec.mounts).map(|mount| mount.describe()).collect(),
        network: current
            .backend
            .access()
            .map(|access| access.policy_in_force().rules().to_vec())
            .unwrap_or_default(),
        published: current.backend.access().map(|access| access.published.clone()).unwrap_or_default(),
        startup: current.backend.access().map(|access| masked(&access.startup)).unwrap_or_default(),
        secrets: current.backend.access().map(|access| access.secrets.names()).unwrap_or_default(),
        origin: sandbox.origin()?.map(|origin| origin.name),
        attempt: sandbox.read(|rows| rows.attempt())?,
        mirror,
    })
}

fn masked(startup: &Startup) -> Startup {
    let env =
        startup.env.iter().map(|(name, value)| (name.clone(), belay_base::masking::mask_named(name, value)));
    Startup { env: env.collect(), ..startup.clone() }
}
