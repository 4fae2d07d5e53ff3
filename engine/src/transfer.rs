//! Copies between the host and a sandbox.

use std::path::{Path, PathBuf};

use belay_backends::kinds::runner_of;
use belay_backends::tar_stream::{Owners, pack_host, pack_tree, through_pipe, unpack};
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::path::{TreePath, host_path, path_bytes};
use belay_base::quoting::quote;
use belay_base::risk::{Risk, Targets};
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::files::FileKind;
use tar::Builder;

use crate::steps::beginning::Beginning;
use crate::steps::open::in_step;

/// Copies a host file or directory into the sandbox, as a step of the timeline. Returns the path of the copy.
///
/// As with `cp -r`, the copy goes inside `destination` if that is a directory, or if `into` is true.
pub fn copy_in(sandbox: &Sandbox, source: &Path, destination: &TreePath, into: bool) -> Result<TreePath> {
    let action = format!("copy {}", source.display());
    let source = source.canonicalize().doing(&action)?;
    let files = sandbox.files(Moment::Now)?;
    // Refuse to replace a file that no checkpoint holds, since it could not be restored.
    let is_saved = |path: &TreePath| {
        files
            .get(path, false)
            .map(drop)
            .map_err(|error| error.within("not replaced").with_hint("delete it first"))
    };
    let is_directory = files.find(destination, true)?.is_some_and(|node| node.kind == FileKind::Dir);
    let path = match source.file_name() {
        Some(name) if into || is_directory => destination.join(name.as_encoded_bytes()),
        _ => destination.clone(),
    };
    let parent = path.parent().ok_or_else(|| Error::usage("the root itself cannot be replaced"))?;
    if let Some(root) = sandbox.host_root()
        && root.join(path.relative()).starts_with(&source)
    {
        return Err(Error::usage(format!("cannot copy {} into itself", source.display())));
    }

    let line = format!(
        "belay cp {} {}",
        quote(source.file_name().unwrap_or_default().as_encoded_bytes()),
        quote(path.as_bytes())
    );
    let pack = |pipe: &mut _| {
        pack_host(&mut Builder::new(pipe), &source, host_path(path.name()), &*sandbox.engine.reporter)
    };
    in_step(
        sandbox,
        &Beginning::new(sandbox, "cp", &line, &(Risk::UNKNOWN, Targets::default())),
        &action,
        || through_pipe(pack, |archive| runner_of(sandbox)?.unpack(sandbox, archive, &parent, &is_saved)),
    )?;
    Ok(path)
}

/// Copies a file or directory out to the host. Returns the path of the copy.
pub fn copy_out(sandbox: &Sandbox, source: &TreePath, at: Moment, destination: &Path) -> Result<PathBuf> {
    let files = sandbox.files(at)?;
    let node = files.get(source, true)?;
    let name = if source.is_root() { sandbox.name.as_str().as_bytes() } else { source.name() };
    let path = match destination.is_dir() || path_bytes(destination).ends_with(b"/") {
        true => destination.join(host_path(name)),
        false => destination.to_owned(),
    };
    let path = std::path::absolute(path).doing("find the destination")?;
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(Error::new(ErrorKind::UnknownPath, format!("cannot copy to {}", path.display())));
    };
    let reporter = &*sandbox.engine.reporter;
    let pack = |pipe: &mut _| {
        pack_tree(&mut Builder::new(pipe), &files, &node, Path::new(name), Owners::Dropped, reporter)
    };
    through_pipe(pack, |archive| unpack(archive, parent, &TreePath::default(), |_| Ok(())))
        .doing(format_args!("copy {source}"))?;
    Ok(path)
}
