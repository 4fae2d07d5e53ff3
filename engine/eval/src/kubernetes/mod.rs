//! Runs an evaluation's trials on Kubernetes.
//!
//! A [`Run`] pushes each task's machine to a remote, and starts an indexed [`job`] through [`kubectl`]. Each pod is a
//! [`worker`]. The results come back through the remote alone, so they outlast the Job and this process.

mod job;
mod kubectl;
mod worker;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_agents::sign_in::Portable;
use belay_backends::machine::spec::MachineSpec;
use belay_backends::machine::state::Hardware;
use belay_backends::supervised::control::stop;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::names::random;
use belay_base::progress::Silent;
use belay_engine::throwaway::Throwaway;
use belay_history::sandbox::Engine;
use belay_remote::remote::{PushOptions, Remote, push};
use belay_store::{at, private_directory};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::job::{ORDERS_VARIABLE, WORKER_COMMAND};
pub use self::kubectl::Cluster;
pub use self::worker::work;
use self::worker::{Names, Orders};
use crate::prepare::{Contestant, Prepared};
use crate::trial::{Evaluation, Trial};

const POLL: Duration = Duration::from_secs(1);
/// Pods are listed only this often, since there may be a thousand of them.
const LOOK_AT_PODS_EVERY: Duration = Duration::from_secs(10);
/// How long the cluster or the remote may be out of reach, or an image impossible to pull.
const PATIENCE: Duration = Duration::from_secs(90);

/// How the Job is to be made.
pub struct Launch<'a> {
    pub image: &'a str,
    pub parallel: u32,
    /// A strategic merge patch for the Job.
    pub patch: Option<&'a Path>,
    /// Whether the trials are pushed with their memory.
    pub keep: bool,
    /// The `--secret` flags, whose values are in the contestant's profile.
    pub secrets: &'a [String],
}

/// An evaluation on a cluster. The store keeps this until its results have been gathered.
#[derive(Serialize, Deserialize)]
pub struct Run {
    names: Names,
    cluster: Cluster,
    pub remote: String,
    pub tasks: Vec<String>,
    /// Whether the user has named a single task, and not a set of them.
    pub is_single: bool,
    #[serde(skip)]
    largest: Option<Hardware>,
}

fn directory(engine: &Engine) -> PathBuf {
    engine.store.directory().join("evals")
}

impl Run {
    pub fn new(cluster: Cluster, remote: &Remote, trials_per_task: u32, is_single: bool) -> Result<Self> {
        if !remote.address.url.starts_with("s3:") {
            return Err(Error::usage(format!(
                "{} is a directory of this host, which pods cannot reach",
                remote.name
            ))
            .with_hint("use a remote on S3"));
        }
        let names = Names { id: format!("eval-{}", hex::encode(random::<4>())), trials_per_task };
        Ok(Self { names, cluster, remote: remote.name.clone(), tasks: Vec::new(), is_single, largest: None })
    }

    /// The run `id`, or the last one that was started, unless its results have been gathered.
    pub fn find(engine: &Engine, id: Option<&str>) -> Result<Self> {
        let entries = std::fs::read_dir(directory(engine)).into_iter().flatten().flatten();
        let named = entries.filter(|entry| id.is_none_or(|id| entry.file_name() == id));
        let path = named
            .max_by_key(|entry| entry.metadata().and_then(|own| own.modified()).ok())
            .map(|entry| entry.path());
        let path = path.ok_or_else(|| {
            Error::usage(format!(
                "there is no evaluation{} to attach to",
                id.map(|id| format!(" {id}")).unwrap_or_default()
            ))
            .with_hint("`belay remote show` lists the trials of those that have ended")
        })?;
        std::fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).map_err(at(&path))
    }

    pub fn id(&self) -> &str {
        &self.names.id
    }

    fn job_name(&self) -> String {
        format!("belay-{}", self.id())
    }

    fn trials(&self) -> u32 {
        self.tasks.len() as u32 * self.names.trials_per_task
    }

    /// Pushes a task's machine. Without its memory, each pod boots it in the best way that its node has.
    pub fn add_task(&mut self, remote: &Remote, (machine, prepared): (Throwaway, Prepared)) -> Result<()> {
        let (name, hardware) =
            (self.names.machine(self.tasks.len() as u32), MachineSpec::of(&machine)?.hardware);
        stop(&machine)?;
        remote.attach(&name, &worker::pack(&prepared)?)?;
        push(
            &machine,
            remote,
            &PushOptions {
                name: Some(name.parse()?),
                with_memory: prepared.needs_memory,
                ..PushOptions::default()
            },
        )?;
        let other = self.largest.unwrap_or(hardware);
        self.largest = Some(Hardware {
            cpus: hardware.cpus.max(other.cpus),
            memory_bytes: hardware.memory_bytes.max(other.memory_bytes),
            ..hardware
        });
        self.tasks.push(prepared.task.name);
        Ok(())
    }

    /// The variables of the pods, with all the keys.
    fn variables(
        &self,
        remote: &Remote,
        Contestant { argv, keys, .. }: &Contestant,
        launch: &Launch,
    ) -> Result<BTreeMap<String, String>> {
        let (Portable { variables, files, .. }, text) =
            (Portable::of(argv, &keys.profile), |word: &std::ffi::OsString| {
                word.to_string_lossy().into_owned()
            });
        let orders = Orders {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            names: self.names.clone(),
            url: remote.address.url.clone(),
            key: remote.key.reveal(),
            with_memory: launch.keep,
            env: keys.env.iter().map(|(name, value)| (text(name), text(value))).collect(),
            secrets: launch.secrets.to_vec(),
            granted: keys.granted.clone(),
            real_credentials: keys.real_credentials,
            files: files
                .into_iter()
                .map(|(path, bytes)| (path, String::from_utf8_lossy(&bytes).into_owned()))
                .collect(),
        };
        let secret = |flag: &String| {
            flag.split('@').next().and_then(|name| {
                Some((name.to_owned(), text(keys.profile.variables.get(std::ffi::OsStr::new(name))?)))
            })
        };
        // The others name files and services of this host.
        let is_portable = |name: &String| {
            !["FILE", "BUNDLE", "PROFILE", "CONTAINER", "ROLE"].iter().any(|word| name.contains(word))
        };
        let for_s3 = remote.variables.clone().into_iter().filter(|(name, _)| is_portable(name));
        let orders =
            (ORDERS_VARIABLE.to_owned(), serde_json::to_string(&orders).doing("write the pods' orders")?);
        Ok(variables
            .into_iter()
            .chain(launch.secrets.iter().filter_map(secret))
            .chain(for_s3)
            .chain([orders])
            .collect())
    }

    /// Creates the Secret and the Job. If that fails, neither is left.
    pub fn start(
        &self,
        engine: &Engine,
        remote: &Remote,
        contestant: &Contestant,
        launch: &Launch,
    ) -> Result<()> {
        let (cluster, name) = (&self.cluster, self.job_name());
        let shape = job::Shape {
            image: launch.image,
            trials: self.trials(),
            parallel: launch.parallel,
            hardware: self.largest.ok_or_else(|| Error::new(ErrorKind::Task, "no task can be run"))?,
            kvm_resource: cluster.kvm_resource(engine),
            uses_host_network: remote.address.is_on_loopback(),
        };
        let mut wanted = job::job(&name, &shape);
        if let Some(patch) = launch.patch {
            wanted = cluster.json(
                engine,
                &["patch", "--local", "-f", "-", "--patch-file", &patch.to_string_lossy()],
                Some(&wanted),
            )?;
        }
        let (file, secret) = (
            directory(engine).join(self.id()),
            job::secret(&name, &self.variables(remote, contestant, launch)?),
        );
        private_directory(&directory(engine))?;
        std::fs::write(&file, json!(self).to_string()).map_err(at(&file))?;
        let create = || {
            // `create` and not `apply`, which would copy the keys into an annotation.
            cluster.run(engine, &["create", "-f", "-"], Some(&secret))?;
            let uid = &cluster.json(engine, &["create", "-f", "-"], Some(&wanted))?["metadata"]["uid"];
            // Then the Secret goes whenever the Job does.
            let owner = json!({"metadata": {"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}]}});
            cluster.run(engine, &["patch", "secret", &name, "-p", &owner.to_string()], None).map(drop)
        };
        create().or_else(|error| self.clean_up(engine).and(Err(error.clone())).or(Err(error)))
    }

    fn clean_up(&self, engine: &Engine) -> Result<()> {
        let (engine, file) = (engine.with_reporter(Arc::new(Silent)), directory(engine).join(self.id()));
        self.cluster.run(
            &engine,
            &["delete", "job,secret", &self.job_name(), "--ignore-not-found", "--cascade=foreground"],
            None,
        )?;
        // Another command may have attached too, and have been first.
        let _ = std::fs::remove_file(file);
        Ok(())
    }

    fn pods(&self, engine: &Engine, condition: &str) -> Result<Vec<Value>> {
        let (of_job, condition) =
            (format!("--selector=job-name={}", self.job_name()), format!("--field-selector={condition}"));
        let mut listed = self.cluster.json(engine, &["get", "pods", &of_job, &condition], None)?;
        Ok(listed["items"].as_array_mut().map(std::mem::take).unwrap_or_default())
    }

    /// Waits for all trials, and then deletes the Job. `on_trial` gets each one with its task's name.
    pub fn gather(
        &self,
        engine: &Engine,
        remote: &Remote,
        on_trial: &dyn Fn(&str, &Trial),
    ) -> Result<Vec<Evaluation>> {
        let again = format!(
            "the trials go on; `belay eval --attach {}` gathers them, and `kubectl delete job {}` stops them",
            self.id(),
            self.job_name()
        );
        let (mut results, mut watch) =
            (BTreeMap::new(), Watch { told: HashSet::new(), looked_at: Instant::now(), stuck_since: None });
        let mut answered_at = Instant::now();
        while results.len() < self.trials() as usize {
            engine
                .reporter
                .step("running the trials", results.len() as u64, Some(self.trials().into()))
                .map_err(|error| error.with_hint(&again))?;
            match self.poll(engine, remote, &mut results, on_trial).and_then(|()| watch.look(self, engine)) {
                Ok(None) => answered_at = Instant::now(),
                Ok(Some(hopeless)) => return self.clean_up(engine).and(Err(hopeless)),
                Err(error)
                    if matches!(error.kind(), ErrorKind::Cluster | ErrorKind::Remote)
                        && answered_at.elapsed() < PATIENCE => {}
                Err(error) => return Err(error.with_hint(again)),
            }
            std::thread::sleep(if results.len() < self.trials() as usize { POLL } else { Duration::ZERO });
        }
        self.clean_up(engine).unwrap_or_else(|error| {
            engine.reporter.notice(&format!("the Job {} is not deleted: {error}", self.job_name()))
        });
        let all = Vec::from_iter(results.into_values());
        Ok(self
            .tasks
            .iter()
            .zip(all.chunks(self.names.trials_per_task as usize))
            .map(|(task, trials)| Evaluation::new(task, trials.to_vec()))
            .collect())
    }

    /// Adds the results of the trials that have ended since the last call.
    fn poll(
        &self,
        engine: &Engine,
        remote: &Remote,
        results: &mut BTreeMap<u32, Trial>,
        on_trial: &dyn Fn(&str, &Trial),
    ) -> Result<()> {
        let status =
            self.cluster.json(engine, &["get", "job", &self.job_name(), "--ignore-not-found"], None)?;
        let [completed, failed] =
            ["completedIndexes", "failedIndexes"].map(|list| job::indexes(&status["status"][list]));
        let has_ended = |index: &u32| {
            status.is_null()
                || job::is_finished(&status)
                || completed.contains(index)
                || failed.contains(index)
        };
        let mut failed_pods = None;
        for index in Vec::from_iter(
            (0..self.trials()).filter(|index| has_ended(index) && !results.contains_key(index)),
        ) {
            let (task, number, name) = self.names.trial(index);
            let trial =
                match remote.sandbox(&name)?.and_then(|listed| serde_json::from_str(&listed.note?).ok()) {
                    Some(trial) => trial,
                    None => {
                        let pods = failed_pods
                            .take()
                            .map_or_else(|| self.pods(engine, "status.phase=Failed"), Ok)?;
                        let why = job::last_words(failed_pods.insert(pods), index)
                            .map(|words| format!("its pods failed: {words}"));
                        Trial {
                            trial: number,
                            error: why.or(Some("the Job ended without running it".to_owned())),
                            ..Trial::default()
                        }
                    }
                };
            on_trial(&self.tasks[task as usize], &trial);
            results.insert(index, trial);
        }
        Ok(())
    }
}

/// Looks out for pods that do not start.
struct Watch {
    told: HashSet<String>,
    looked_at: Instant,
    stuck_since: Option<Instant>,
}

impl Watch {
    /// Reports each obstacle once. Returns an error for one that will not go away.
    fn look(&mut self, run: &Run, engine: &Engine) -> Result<Option<Error>> {
        if self.looked_at.elapsed() < LOOK_AT_PODS_EVERY {
            return Ok(None);
        }
        self.looked_at = Instant::now();
        let pods = run.pods(engine, "status.phase!=Succeeded")?;
        let mut obstacles = Vec::from_iter(pods.iter().filter_map(job::obstacle));
        // A quota or an admission rule refuses a pod before there is one to look at.
        let of_job = format!("--field-selector=involvedObject.name={},reason=FailedCreate", run.job_name());
        let events = pods
            .is_empty()
            .then(|| run.cluster.json(engine, &["get", "events", &of_job], None).ok())
            .flatten()
            .unwrap_or_default();
        obstacles.extend(events["items"][0]["message"].as_str().map(|message| ("FailedCreate", message)));
        for (_, message) in obstacles.iter().filter(|(word, _)| self.told.insert((*word).to_owned())) {
            engine.reporter.notice(&format!("a pod is waiting: {message}"));
        }
        let of_image = Vec::from_iter(obstacles.iter().filter(|(word, _)| word.contains("Image")));
        self.stuck_since = (!pods.is_empty() && of_image.len() == pods.len())
            .then(|| self.stuck_since.unwrap_or_else(Instant::now));
        let is_hopeless = |word: &str| {
            word == "InvalidImageName" || self.stuck_since.is_some_and(|since| since.elapsed() > PATIENCE)
        };
        Ok(of_image.first().filter(|(word, _)| is_hopeless(word)).map(|(_, message)| {
            Error::new(ErrorKind::Cluster, format!("no pod can get the worker's image: {message}"))
                .with_hint("push the image that `tui/package` builds to a registry that the cluster reaches")
        }))
    }
}
