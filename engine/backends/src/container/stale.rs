//! Checks that a running container sees its layer as belay has left it.
//!
//! An overlay keeps each name that a program is using, such as an open file or a working directory, whatever happens to
//! the directories below the overlay.

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use belay_base::path::{TreePath, host_path};
use belay_directory::attributes;
use belay_history::tracked::Enclosure;
use belay_tree::snapshot::Meta;
use belay_tree::view::layer::is_opaque;

use super::spec::ContainerSpec;

/// Whether the container's programs see something else at one of `paths`, relative to `/`, than its layer says.
pub(super) fn is_any_stale(spec: &ContainerSpec, paths: &[TreePath]) -> bool {
    let Some(init) = spec.init() else { return false };
    let homes = Homes {
        seen: Path::new(&format!("/proc/{}/root", init.pid())).join(spec.home.relative()),
        layer: spec.layer.root.path().join(spec.home.relative()),
        real: host_path(&spec.host.real_home),
        hidden: spec.hidden_in_home(),
    };
    let is_shared = |path: &TreePath| spec.folders.iter().any(|own| path.starts_with(&own.place));
    let paths = paths.iter().map(|path| TreePath::machine_root().below(path)).filter(|path| !is_shared(path));
    paths.filter_map(|path| path.strip_prefix(&spec.home)).any(|path| homes.is_stale(&path))
}

/// The home directory as programs see it, and the two directories that it is made of.
struct Homes<'a> {
    seen: PathBuf,
    layer: PathBuf,
    real: &'a Path,
    hidden: Vec<TreePath>,
}

impl Homes<'_> {
    fn is_stale(&self, path: &TreePath) -> bool {
        let look = |home: &Path| home.join(path.relative()).symlink_metadata().ok();
        let (seen, own) = (look(&self.seen), look(&self.layer));
        match own {
            Some(own) if own.file_type().is_char_device() => seen.is_some(),
            Some(own) if own.is_dir() => {
                !seen.is_some_and(|seen| is_same_file(&seen, &own)) || self.has_stale_opacity(path)
            }
            Some(own) => !seen.is_some_and(|seen| is_same_file(&seen, &own)),
            None if self.hidden.iter().any(|own| path.starts_with(own)) => false,
            None => match (seen, look(self.real).filter(|_| self.shows_real(path))) {
                (Some(seen), Some(real)) if real.is_dir() => !seen.is_dir() || seen.nlink() == 0,
                (Some(seen), Some(real)) => !is_same_file(&seen, &real),
                (seen, real) => seen.is_some() || real.is_some(),
            },
        }
    }

    /// Looks at one real file in `directory`, which must show unless the layer's directory is opaque.
    fn has_stale_opacity(&self, directory: &TreePath) -> bool {
        let real = self.real.join(directory.relative()).read_dir().into_iter().flatten().flatten();
        let mut untouched = real.map(|entry| directory.join(entry.file_name().as_encoded_bytes()));
        let is_untouched = |path: &TreePath| {
            !self.hidden.contains(path) && self.layer.join(path.relative()).symlink_metadata().is_err()
        };
        untouched.find(is_untouched).is_some_and(|path| {
            self.seen.join(path.relative()).symlink_metadata().is_ok() != self.shows_real(&path)
        })
    }

    fn shows_real(&self, path: &TreePath) -> bool {
        let xattrs = |above: TreePath| {
            std::fs::File::open(self.layer.join(above.relative()).join(".")).and_then(attributes::read).ok()
        };
        !path
            .ancestors()
            .skip(1)
            .filter_map(xattrs)
            .any(|xattrs| is_opaque(&Meta { xattrs, ..Meta::default() }))
    }
}

fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    (a.mode(), a.size(), a.modified().ok()) == (b.mode(), b.size(), b.modified().ok())
}
