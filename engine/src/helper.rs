//! The main function of a helper process.

use belay_backends::folder::keeper;
use belay_backends::kinds::run_supervisor;
use belay_backends::supervised::abandoned::remove_abandoned;
use belay_backends::supervised::inside;
use belay_backends::supervised::inside::Inside;
use belay_base::error::{Error, Result};
use belay_base::ids::RunNumber;
use belay_history::helper::Job;
use belay_history::host::Host;
use belay_history::sandbox::{AgentRules, Engine, Sandbox};
use belay_history::telemetry::run_export;
use belay_history::thinning::prune::thin;
use belay_history::watch;
use belay_tracing::Recorder;
use belay_wire::inside::Answer;
use serde::Deserialize;

use crate::wiring::wiring;

/// The main function of a helper process. `review` reviews the run with a given number, and `answer` handles the
/// `belay` commands that programs in a machine run.
///
/// The job arrives on standard input, because other users can read a process's arguments, and a proxy's address may
/// contain a password.
pub fn run_helper(
    agents: AgentRules,
    review: fn(&Sandbox, RunNumber) -> Result<()>,
    answer: impl FnOnce(Inside) -> Answer,
) -> Result<()> {
    // Read one value and do not wait for the end of the input, which stays open while an answer is wanted.
    let mut input = serde_json::Deserializer::from_reader(std::io::stdin().lock());
    let (job, host) = match <(Job, Host)>::deserialize(&mut input) {
        // An idle helper was not needed after all.
        Err(error) if error.is_eof() => return Ok(()),
        described => described.map_err(|_| Error::usage("this command is belay's own"))?,
    };
    drop(input);
    // These helpers do not exit for a store upgrade, because only the user may end the programs that depend on them.
    if !matches!(job, Job::KeepTerminals(_) | Job::RunDetached(_)) {
        belay_store::make_way_for_upgrades(host.store.clone());
    }
    let join = |host| Engine::join(host, wiring(agents));
    match job {
        Job::Answer(sandbox, request) => {
            let recorder = Recorder::install(host.span_database());
            inside::answer(&join(host)?, sandbox, request, &recorder, answer)
        }
        Job::KeepTerminals(sandbox) => keeper::keep(&join(host)?.sandbox_by_id(sandbox)?),
        Job::RunDetached(detached) => crate::detached::run(*detached, || join(host.clone())),
        Job::Supervise(launch) => {
            let recorder = Recorder::install(host.span_database());
            run_supervisor(&join(host)?, *launch, &recorder)
        }
        // The store may have been deleted since the job was sent, and opening it would create it again.
        _ if !host.store.exists() => Ok(()),
        Job::MergePacks => join(host)?.store.merge(),
        Job::Export(collector, since) => run_export(&join(host)?, &collector, since),
        Job::Review(sandbox, run) => review(&join(host)?.sandbox_by_id(sandbox)?, run),
        Job::RemoveAbandoned => remove_abandoned(&join(host)?),
        Job::Outlast(shell, step) => crate::steps::typed::outlast(&join(host)?, shell, step),
        Job::Thin => thin(&join(host)?),
        Job::Watch(sandbox) => watch::run_watcher(&join(host)?.sandbox_by_id(sandbox)?),
    }
}
