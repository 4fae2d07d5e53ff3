//! Lets an agent try one job several times, each time in a fork, and checks each attempt.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use belay_agents::known::Profile;
use belay_agents::launch::launch;
use belay_agents::placement::workdir;
use belay_agents::sign_in::RealCredentials;
use belay_backends::program::Exec;
use belay_backends::secrets::{self, NewSecret};
use belay_backends::supervised::control::stop;
use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::SandboxName;
use belay_base::progress::Silent;
use belay_base::risk::Risk;
use belay_catalog::PackedOutput;
use belay_catalog::evidence::Footprint;
use belay_catalog::kinship::Attempt;
use belay_catalog::steps::StepRow;
use belay_engine::checkpoint::save_changes;
use belay_engine::collect_output::exec_unattended;
use belay_engine::fork::fork_without_agents;
use belay_history::removal::remove_sandbox;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::changes::FileChange;
use belay_tree::files::FileKind;
use serde::Serialize;

use crate::test_command::{Check, Health, Prober};

const PLACEHOLDER: &str = "{attempt}";

/// What each attempt runs.
pub struct Job {
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub profile: Profile,
    pub secrets: Vec<NewSecret>,
    pub real_credentials: RealCredentials,
    /// The directory of the host in which the user has asked.
    pub directory: PathBuf,
    pub time_limit: Duration,
    pub check: Check,
}

#[derive(Clone, Serialize)]
pub struct AttemptResult {
    pub sandbox: SandboxName,
    pub passed: bool,
    /// What the attempt has changed, without caches, packages' files and git's own.
    pub files: Vec<FileChange>,
    /// How long the agent took.
    pub duration_ms: u64,
    pub agent_exit_code: Option<i32>,
    pub remark: String,
}

#[derive(Serialize)]
pub struct Explored {
    pub attempts: Vec<AttemptResult>,
    /// Of those that passed, the one that changed the fewest files, and of those the fewest bytes. One that changed nothing
    /// comes last, and one whose agent failed or ran out of time just before that.
    pub best: Option<SandboxName>,
}

/// The forks, each with the command that starts its agent.
pub struct Exploration<'a> {
    job: &'a Job,
    pub attempts: Vec<(Sandbox, Exec)>,
}

impl<'a> Exploration<'a> {
    /// Forks `origin` as it is now, and sets the agent up in each fork. If that fails, no fork is left.
    pub fn prepare(origin: &Sandbox, job: &'a Job, count: usize) -> Result<Self> {
        origin.check_owned()?;
        let (from, workdir) = (save_changes(origin)?.id.number(), workdir(origin, &job.directory)?);
        let (mut forks, mut attempts) = (Vec::new(), Vec::new());
        let prepare = |number: usize| {
            origin.engine.reporter.step("making the forks", number as u64 - 1, Some(count as u64))?;
            let (short, taken) =
                (&origin.name.as_str()[..origin.name.as_str().len().min(50)], origin.engine.sandboxes()?);
            let mut names = (1..).map(|number| format!("{short}-try-{number}"));
            let name =
                names.find(|name| taken.iter().all(|own| own.name.as_str() != name)).unwrap_or_default();
            let fork = fork_without_agents(origin, &name.parse()?, from)?;
            forks.push(fork.clone());
            fork.write(|rows| rows.set_attempt(Some(&Attempt { passed: None, remark: String::new() })))?;
            job.secrets.iter().try_for_each(|secret| secrets::add(&fork, secret).map(drop))?;
            let fill = |word: &OsString| {
                word.to_str()
                    .map_or(word.clone(), |text| text.replace(PLACEHOLDER, &number.to_string()).into())
            };
            let (argv, fork) = (Vec::from_iter(job.argv.iter().map(fill)), fork.current()?);
            let mut exec =
                launch(&fork, &argv, &job.directory, &job.profile, job.env.clone(), job.real_credentials)?;
            exec.env.push(("BELAY_ATTEMPT".into(), number.to_string().into()));
            attempts
                .push((fork.current()?, Exec { workdir: workdir.clone(), follow_rewinds: false, ..exec }));
            Ok::<_, Error>(())
        };
        if let Err(error) = (1..=count).try_for_each(prepare) {
            // The first error is the one that explains.
            forks
                .iter()
                .for_each(|fork| _ = remove_sandbox(&fork.with_reporter(std::sync::Arc::new(Silent))));
            return Err(error);
        }
        Ok(Self { job, attempts })
    }

    /// Runs the attempts, at most `parallel` at a time. Each fork is left stopped.
    pub fn run(&self, parallel: usize, on_result: &(dyn Fn(&AttemptResult) + Sync)) -> Result<Explored> {
        let next = AtomicUsize::new(0);
        let work = || {
            let mine = std::iter::from_fn(|| Some(next.fetch_add(1, Ordering::Relaxed)))
                .map_while(|index| Some((index, self.attempts.get(index)?)));
            Vec::from_iter(
                mine.map(|(index, (fork, exec))| (index, self.attempt(fork, exec).inspect(on_result))),
            )
        };
        let mut results = std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..parallel.min(self.attempts.len())).map(|_| scope.spawn(work)));
            Vec::from_iter(
                threads.into_iter().flat_map(|thread| {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                }),
            )
        });
        results.sort_by_key(|(index, _)| *index);
        let attempts = results.into_iter().map(|(_, result)| result).collect::<Result<Vec<_>>>()?;
        let size = |node: &Option<belay_tree::files::Node>| node.as_ref().map_or(0, |node| node.size);
        let bytes = |own: &AttemptResult| {
            own.files.iter().map(|file| size(&file.old).abs_diff(size(&file.new))).sum::<u64>()
        };
        let best = attempts
            .iter()
            .filter(|own| own.passed)
            .min_by_key(|own| {
                (own.files.is_empty(), own.agent_exit_code != Some(0), own.files.len(), bytes(own))
            })
            .map(|own| own.sandbox.clone());
        Ok(Explored { attempts, best })
    }

    /// A failure of belay's in one attempt is that attempt's result, so that the others still count.
    fn attempt(&self, fork: &Sandbox, exec: &Exec) -> Result<AttemptResult> {
        let mut result = AttemptResult {
            sandbox: fork.name.clone(),
            passed: false,
            files: Vec::new(),
            duration_ms: 0,
            agent_exit_code: None,
            remark: String::new(),
        };
        let outcome = fork
            .engine
            .reporter
            .check_cancelled()
            .and_then(|()| self.work_and_check(fork, exec, &mut result));
        outcome.iter().for_each(|&passed| result.passed = passed);
        outcome.as_ref().err().into_iter().for_each(|error| result.remark = error.to_string());
        let fork = fork.with_reporter(std::sync::Arc::new(Silent));
        // The user may have removed the fork meanwhile.
        let _ = stop(&fork);
        let _ = fork.write(|rows| {
            rows.set_attempt(Some(&Attempt { passed: Some(result.passed), remark: result.remark.clone() }))
        });
        match outcome {
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                Err(error.with_hint("the forks stay; `belay sandbox ls` lists them"))
            }
            _ => Ok(result),
        }
    }

    fn work_and_check(&self, fork: &Sandbox, exec: &Exec, result: &mut AttemptResult) -> Result<bool> {
        let (started, check) = (Instant::now(), &self.job.check);
        let (finished, printed) = exec_unattended(fork, exec, &[], self.job.time_limit)?;
        fork.engine.reporter.check_cancelled()?;
        (result.duration_ms, result.agent_exit_code) =
            (started.elapsed().as_millis() as u64, finished.exit_code);
        let end = finished.after.as_ref().map_or_else(|| fork.head_number(), |after| Ok(after.number()))?;
        let start = finished.before.as_ref().map_or(CheckpointNumber::FIRST, |before| before.number());
        let (mut diff, projects) =
            (fork.diff(Moment::Checkpoint(start), Moment::Checkpoint(end))?, fork.shared_folders());
        let is_in_project = |file: &FileChange| {
            projects.is_empty() || projects.iter().any(|own| file.path.starts_with(&own.place))
        };
        result.files = diff
            .files
            .extract_if(.., |file| file.noise.is_none() && file.kind != FileKind::Dir && is_in_project(file))
            .collect();

        // The check runs in a copy, so what it writes is no part of the attempt. The timeline gets a step that shows it.
        let probe = Prober::new(fork, check, &|_| ()).at(end)?.clone();
        let (line, output) = (format!("check: {}", check.line()), PackedOutput::new(&probe.output)?);
        let limits = fork.engine.store.limits();
        fork.write(|rows| {
            let (before, footprint) = (Some(rows.head()?), &Footprint::default());
            let step = StepRow {
                actor: "belay",
                line: &line,
                risk: Risk::NONE,
                before,
                waiter: 0,
                session: None,
                trace: None,
                footprint,
                outside: None,
            };
            rows.keep_output(rows.add_ended_step(&step, rows.head()?, probe.exit_code)?, &output, limits)
        })?;

        let last = |text: &str| text.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
        let agent = match finished.exit_code {
            _ if printed.timed_out => Some("the agent ran out of time".to_owned()),
            Some(code @ 1..) => Some(format!("the agent exited with {code}{}", last(&printed.ending()))),
            _ => None,
        };
        let passed = probe.result == Health::Good;
        let verdict = if passed {
            format!("`{}` passes", check.line())
        } else {
            format!("the check exited with {}{}", probe.exit_code, last(&probe.output))
        };
        result.remark = Vec::from_iter(agent.into_iter().chain([verdict])).join("; ");
        Ok(passed)
    }
}
