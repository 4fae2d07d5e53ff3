//! Programs that are started in the background, and what is kept so that a container can start them again.

use std::io::Read;
use std::path::PathBuf;
use std::process::Stdio;

use belay_base::error::{Context, Result};
use belay_base::ids::StepNumber;
use belay_store::{at, decode, encode, private_directory};

use crate::helper::{Detached, Job};
use crate::sandbox::Sandbox;

/// The file is in no checkpoint and no archive, because the program's variables may hold credentials.
fn file(sandbox: &Sandbox, step: StepNumber) -> PathBuf {
    sandbox.directory().join("detached").join(step.to_string())
}

pub fn remember(sandbox: &Sandbox, step: StepNumber, job: &Detached) -> Result<()> {
    let path = file(sandbox, step);
    private_directory(&path.with_file_name(""))?;
    std::fs::write(&path, encode(job)).map_err(at(&path))
}

/// Whether `step` has started a program in the background that can be started again.
pub fn is_remembered(sandbox: &Sandbox, step: StepNumber) -> bool {
    file(sandbox, step).exists()
}

/// Returns once the program has failed, or has run for a moment. The caller must not hold the sandbox's lock.
pub fn start_again(sandbox: &Sandbox, step: StepNumber) -> Result<()> {
    let path = file(sandbox, step);
    let job: Detached = decode(&std::fs::read(&path).map_err(at(&path))?)?;
    let (_, mut reply) = sandbox.engine.spawn_helper(&Job::RunDetached(Box::new(job)), Stdio::null())?;
    reply.read_exact(&mut [0]).doing("start the program")
}
