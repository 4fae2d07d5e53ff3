//! What a pod does: it pulls a task's machine, runs one trial, and pushes that.

use std::collections::BTreeMap;
use std::path::PathBuf;

use belay_agents::known::Profile;
use belay_agents::sign_in::RealCredentials;
use belay_backends::secrets::{self, NewSecret};
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_engine::throwaway::Throwaway;
use belay_history::access::ThrowawaySettings;
use belay_remote::remote::{PushOptions, Remotes, Transferred, pull, push};
use serde::{Deserialize, Serialize};

use crate::prepare::{Keys, Prepared};
use crate::trial::{Start, Trial};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What every pod of one evaluation is told, through the Secret. The values of `secrets`, the agent's own variables and
/// those for S3 are variables of the Secret.
#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub version: String,
    pub names: Names,
    pub url: String,
    pub key: String,
    pub with_memory: bool,
    pub env: Vec<(String, String)>,
    pub secrets: Vec<String>,
    pub granted: BTreeMap<String, String>,
    pub real_credentials: RealCredentials,
    /// The agent's settings, by their paths in the home directory.
    pub files: Vec<(PathBuf, String)>,
}

/// What an evaluation's sandboxes are called at the remote.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Names {
    pub id: String,
    pub trials_per_task: u32,
}

impl Names {
    pub(super) fn machine(&self, task: u32) -> String {
        format!("{}-{}", self.id, task + 1)
    }

    /// The task that the pod with this index runs, its trial's number, and that trial's name.
    pub(super) fn trial(&self, index: u32) -> (u32, u32, String) {
        let (task, number) = (index / self.trials_per_task, index % self.trials_per_task + 1);
        (task, number, format!("{}-{number}", self.machine(task)))
    }
}

pub(super) fn pack(prepared: &Prepared) -> Result<Vec<u8>> {
    Ok(belay_store::encode(&(
        serde_json::to_string(prepared).doing("write the task")?,
        serde_bytes::Bytes::new(&prepared.tests),
    )))
}

fn unpack(bytes: &[u8]) -> Result<Prepared> {
    let (text, tests): (String, serde_bytes::ByteBuf) = belay_store::decode(bytes)?;
    Ok(Prepared { tests: tests.into_vec(), ..serde_json::from_str(&text).doing("read the task")? })
}

/// Runs the trial with this index, unless it has a result already. Returns the pull and the push.
///
/// The result is part of the trial's manifest. Only one pod can write that, so a trial counts once however often it ran.
pub fn work(remotes: &Remotes, orders: &str, index: u32, mut profile: Profile) -> Result<Vec<Transferred>> {
    let version =
        serde_json::from_str::<serde_json::Value>(orders).doing("read the pod's orders")?["version"].take();
    if version != VERSION {
        return Err(Error::new(
            ErrorKind::Cluster,
            format!("the worker's image has belay {VERSION}, and the evaluation was started by {version}"),
        ));
    }
    let orders: Orders = serde_json::from_str(orders).doing("read the pod's orders")?;
    remotes.add("eval", &orders.url, Some(orders.key.parse()?))?;
    let (remote, (task, number, name)) = (remotes.open(None)?, orders.names.trial(index));
    if remote.sandbox(&name)?.is_some() {
        return Ok(Vec::new());
    }
    for (path, text) in &orders.files {
        let path = profile.home.join(path);
        belay_store::private_directory(path.parent().unwrap_or(&profile.home))?;
        std::fs::write(&path, text).doing("write the agent's settings")?;
    }
    let env = Vec::from_iter(orders.env.iter().map(|(name, value)| (name.into(), value.into())));
    profile.variables.extend(env.clone());
    let secrets = orders.secrets.iter().map(|text| NewSecret::read(text, None)).collect::<Result<_>>()?;
    let keys =
        Keys { env, profile, secrets, real_credentials: orders.real_credentials, granted: orders.granted };

    let base = orders.names.machine(task);
    let (prepared, (mirror, pulled)) =
        (unpack(&remote.attachment(&base)?)?, pull(&remote, &base, &base.parse()?)?);
    let settings = ThrowawaySettings::new(prepared.task.environment.network.policy()?).freezing_agents();
    let machine = Throwaway::fork(&mirror, "eval", mirror.head_number()?, settings)?;
    let trial = Start::new(machine, &prepared, &keys)?.trial(number, true)?;
    let kept = remotes.engine.sandbox(trial.sandbox.as_deref().unwrap_or_default())?;
    let note =
        serde_json::to_string(&Trial { sandbox: Some(name.clone()), ..trial }).doing("write the result")?;
    let with_memory = orders.with_memory && secrets::exposed(&kept)?.is_empty();
    match push(
        &kept,
        &remote,
        &PushOptions { name: Some(name.parse()?), with_memory, resends: false, note: Some(note) },
    ) {
        Err(error) if error.kind() == ErrorKind::NotOwner => Ok(vec![pulled]),
        pushed => Ok(vec![pulled, pushed?]),
    }
}
