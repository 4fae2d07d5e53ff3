//! Builds a task's Dockerfile into an image of the store, with docker, podman or buildah.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use belay_backends::machine::images::find_image;
use belay_backends::machine::options::MachineOptions;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_engine::collect_output::{KEPT_BYTES, on_host};
use belay_history::sandbox::Engine;
use belay_store::{at, private_directory};

use crate::task::Task;

const BUILDERS: [&str; 3] = ["docker", "podman", "buildah"];
const ANSWER_WITHIN: Duration = Duration::from_secs(30);

/// A built image. Its archive is deleted when this is dropped, by which time the store has imported it.
pub struct Built {
    pub options: MachineOptions,
    _archive: Option<tempfile::TempPath>,
}

fn run(engine: &Engine, builder: &str, arguments: &[&OsStr], limit: Duration) -> Result<()> {
    let mut command = Command::new(builder);
    command.args(arguments).env("PATH", &engine.host.search_path);
    let (code, printed) =
        on_host(engine, command, &[], limit, KEPT_BYTES).doing(format_args!("run {builder}"))?;
    engine.reporter.check_cancelled()?;
    let why = if printed.timed_out {
        "it took longer than build_timeout_sec".to_owned()
    } else {
        printed.ending().replace('\n', "; ")
    };
    if code == 0 {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Task, format!("`{builder} {}` failed: {why}", arguments[0].display())))
    }
}

pub fn build(engine: &Engine, task: &Task) -> Result<Built> {
    // docker's client is often installed without an engine to talk to.
    let works = |builder: &&str| run(engine, builder, &["info".as_ref()], ANSWER_WITHIN).is_ok();
    let builder = BUILDERS.into_iter().find(works);
    engine.reporter.check_cancelled()?;
    let builder = builder.ok_or_else(|| {
        Error::new(
            ErrorKind::MissingTool,
            format!("{} has a Dockerfile, and no docker, podman or buildah works here", task.name),
        )
        .with_hint("install one of them, or name a built image in docker_image")
    })?;
    engine.reporter.step(&format!("building the image of {} with {builder}", task.name), 0, None)?;
    let directory = engine.store.directory().join("built");
    private_directory(&directory)?;
    let id_file = tempfile::NamedTempFile::with_prefix_in(belay_store::TEMPORARY, &directory)
        .map_err(at(&directory))?;
    let (context, limit) = (task.directory.join("environment"), task.environment.time_limit());
    let flags: &[&str] =
        if builder == "docker" { &["build"] } else { &["build", "--layers", "--format", "docker"] };
    let words = flags.iter().map(OsStr::new).chain([
        "--iidfile".as_ref(),
        id_file.path().as_os_str(),
        context.as_os_str(),
    ]);
    run(engine, builder, &Vec::from_iter(words), limit)?;

    let id = std::fs::read_to_string(id_file.path()).map_err(at(id_file.path()))?;
    let id = id.trim().trim_start_matches("sha256:");
    let path = directory
        .join(format!("{}.tar", String::from_iter(id.chars().filter(char::is_ascii_hexdigit).take(16))));
    let options = MachineOptions { image: Some(path.to_string_lossy().into_owned()), ..task.machine() };
    if find_image(engine, &path.to_string_lossy()).is_ok() {
        return Ok(Built { options, _archive: None });
    }
    save(engine, builder, id, &path).map(|archive| Built { options, _archive: Some(archive) })
}

fn save(engine: &Engine, builder: &str, id: &str, path: &Path) -> Result<tempfile::TempPath> {
    // A run that was killed may have left a part of it.
    let _ = std::fs::remove_file(path);
    let (archive, target) = (
        tempfile::TempPath::try_from_path(path).map_err(at(path))?,
        format!("docker-archive:{}", path.display()),
    );
    let words: &[&OsStr] = match builder {
        "buildah" => &["push".as_ref(), id.as_ref(), target.as_ref()],
        _ => &["save".as_ref(), "-o".as_ref(), path.as_ref(), id.as_ref()],
    };
    run(engine, builder, words, Duration::MAX).map(|()| archive)
}
