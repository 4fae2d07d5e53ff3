//! Parses an image's name, as the user wrote it, to find where the image comes from.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belay_base::error::{Error, ErrorKind, Result};
use oci_spec::distribution::Reference;

use crate::debian;

/// The prefixes that skopeo uses for images in files.
const FILE_PREFIXES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];
const ARCHIVE_ENDINGS: [&str; 5] = [".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.zst"];

pub enum Origin {
    /// belay's own Debian image, with these extra packages.
    Debian(Vec<String>),
    Registry(Reference),
    File {
        path: PathBuf,
        tag: Option<String>,
    },
}

impl Origin {
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(packages) = debian::packages_in(text) {
            return Ok(Self::Debian(packages));
        }
        let prefixed = FILE_PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix));
        let written = prefixed.unwrap_or(text);
        let is_image = |path: &str| {
            let path = Path::new(path);
            path.exists() && (!path.is_dir() || path.join("oci-layout").exists())
        };
        let (path, tag) = match written.split_once(':') {
            Some((path, tag)) if !is_image(written) => (path, Some(tag.to_owned())),
            _ => (written, None),
        };
        let is_path = prefixed.is_some()
            || path.starts_with(['.', '/', '~'])
            || ARCHIVE_ENDINGS.iter().any(|end| path.ends_with(end));
        if is_path || is_image(path) {
            return Ok(Self::File { path: belay_base::path::resolved(Path::new(path)), tag });
        }
        text.trim_start_matches("docker://").parse().map(Self::Registry).map_err(|error| {
            Error::usage(format!("{text:?} is neither a file nor an image's name: {error}"))
                .with_hint("give a reference such as alpine:3, an OCI layout, a `docker save` archive or a root filesystem's tar")
        })
    }

    /// The name that `belay image ls` shows. Parsing that name gives the same origin.
    pub fn name(&self) -> Result<String> {
        Ok(match self {
            Self::Debian(packages) => debian::image_name(packages)?,
            Self::Registry(reference) => reference.whole(),
            Self::File { path, tag: Some(tag) } => format!("{}:{tag}", path.display()),
            Self::File { path, tag: None } => path.display().to_string(),
        })
    }

    /// A string that changes whenever the image's file is rewritten. `None` if there is no such file.
    pub fn stamp(&self) -> Option<String> {
        let Self::File { path, .. } = self else { return None };
        let found = if path.is_dir() { path.join("index.json") } else { path.clone() }.metadata().ok()?;
        Some(format!("{} {}.{}", found.len(), found.ctime(), found.ctime_nsec()))
    }

    pub(crate) fn check_exists(&self) -> Result<()> {
        match self {
            Self::File { path, .. } if self.stamp().is_none() => {
                let what =
                    if path.is_dir() { "is a directory, and not an OCI layout" } else { "does not exist" };
                Err(Error::new(ErrorKind::UnknownImage, format!("{} {what}", path.display()))
                    .with_hint("give an OCI layout, a `docker save` archive or a root filesystem's tar"))
            }
            _ => Ok(()),
        }
    }
}
