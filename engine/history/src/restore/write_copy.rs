//! Writes a snapshot into a new directory, for a fork.

use std::path::{Path, PathBuf};

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::path::{TreePath, below_root, host_path, path_bytes};
use belay_directory::materialize::Materializer;
use belay_directory::plan::Plan;
use belay_store::Store;
use belay_tree::snapshot::{Body, Entry};
use belay_tree::view::FolderView;
use belay_tree::view::layer::is_unremarkable;
use belay_tree::{handles, python_environment};
use bstr::{BString, ByteSlice};
use rustix::fs::CWD;

use crate::sandbox::Engine;
use crate::tracked::Tracked;

const MAX_GIT_FILE: u64 = 1 << 20;

/// Writes `source` into `destination`, which is an empty directory. Returns notes for the user on what was not copied.
/// `is_seen_there` says that programs will find the copy at `destination`, and not in the place of the original.
pub fn write_copy(
    engine: &Engine,
    folder: &Tracked,
    source: &FolderView,
    destination: &Path,
    is_seen_there: bool,
) -> Result<Vec<String>> {
    let (store, top) = (&*engine.store, &source.snapshot.root);
    if !top.is_dir() {
        let message =
            format!("that checkpoint does not have {}, which was moved or unmounted then", folder.place);
        return Err(Error::new(ErrorKind::FolderGone, message)
            .with_flag_hint("choose another with --from", "choose another checkpoint"));
    }
    let action = format!("write to {}", destination.display());
    let root = handles::open_dir(CWD, path_bytes(destination)).doing(&action)?;
    let empty = Entry { body: Body::Fifo, ..top.clone() };
    // In a machine, paths into a mount lead to the fork's own copy.
    let is_host_path = !folder.is_layer()
        && (folder.place.is_root() || folder.place.as_bytes() == path_bytes(folder.spec.root.path()));
    let mut survey = Survey { own: (!is_host_path).then(|| folder.place.clone()), ..Survey::default() };
    survey.visit(source, &TreePath::default(), top)?;
    let writer = Materializer {
        store,
        root: &root,
        plan: &Plan::default(),
        live: &empty,
        exact_times: true,
        reporter: &*engine.reporter,
        total: survey.paths,
        done: 0.into(),
        linked: Default::default(),
    };
    for child in source.entries(&top.body)?.iter() {
        writer.create(&root, &TreePath::default().join(&child.name), child)?;
    }
    let mut notes = Vec::new();
    for (path, cure) in survey.pointers {
        let parent = handles::open_below(&root, &path.parent().unwrap_or_default()).doing(&action)?;
        handles::remove_all(&parent, path.name()).doing(&action)?;
        if let Some(text) = &cure {
            let mut file = handles::create_file(&parent, path.name()).doing(&action)?;
            std::io::Write::write_all(&mut file, text).doing(&action)?;
        }
        let what = if cure.is_some() { "the worktree setting in " } else { "" };
        notes.push(format!("{what}{path} is not copied: it points into the original repository"));
    }
    for (path, target) in survey.links.iter().filter(|_| is_seen_there) {
        if let Some(rest) = below_root(folder.spec.root.path(), host_path(target)) {
            let parent = handles::open_below(&root, &path.parent().unwrap_or_default()).doing(&action)?;
            handles::remove_all(&parent, path.name()).doing(&action)?;
            rustix::fs::symlinkat(
                PathBuf::from_iter(destination.components().chain(rest.components())),
                &parent,
                path.name().as_bytes(),
            )
            .doing(&action)?;
        }
    }
    for (path, entry, text) in survey.python_scripts.iter().filter(|_| is_seen_there) {
        if let Some(moved) = python_environment::with_moved_root(text, folder.spec.root.path(), destination) {
            let parent = handles::open_below(&root, &path.parent().unwrap_or_default()).doing(&action)?;
            handles::remove_all(&parent, path.name()).doing(&action)?;
            let mut file = handles::create_file(&parent, path.name()).doing(&action)?;
            std::io::Write::write_all(&mut file, &moved)
                .and_then(|()| writer.set_meta(&file, path, &entry.meta))
                .and_then(|()| writer.sync_one(&file))
                .doing(&action)?;
        }
    }
    writer
        .set_meta(&root, destination.display(), &top.meta)
        .and_then(|()| writer.sync_one(&root))
        .and_then(|()| writer.sync_rest())
        .doing(&action)?;
    let unsaved =
        source.snapshot.left_out.iter().filter(|(_, reason)| !folder.is_layer() || !is_unremarkable(*reason));
    notes.extend(
        unsaved.map(|(path, reason)| format!("{path} is not copied, since it is not saved: {reason}")),
    );
    Ok(notes)
}

#[derive(Default)]
struct Survey {
    own: Option<TreePath>,
    paths: u64,
    /// The paths that would let git in the copy change the original repository. Each has its replacement contents, or
    /// `None` if it is to be removed.
    pointers: Vec<(TreePath, Option<Vec<u8>>)>,
    /// The symbolic links that have an absolute target, with that target.
    links: Vec<(TreePath, BString)>,
    /// The files of Python environments that may name the original, with their text.
    python_scripts: Vec<(TreePath, Entry, Vec<u8>)>,
}

impl Survey {
    fn visit(&mut self, view: &FolderView, path: &TreePath, directory: &Entry) -> Result<()> {
        let (store, children) = (view.store(), view.entries(&directory.body)?.to_vec());
        let is_repository =
            ["HEAD", "objects"].iter().all(|name| children.iter().any(|child| child.name == *name));
        let inside = self.own.clone();
        let leaves = |target: &[u8]| match TreePath::machine_root().resolve(target).zip(inside.as_ref()) {
            _ if !target.starts_with(b"/") => path.resolve(target).is_none(),
            Some((target, inside)) => !target.starts_with(inside),
            None => true,
        };
        let is_worktree_entry = path.parent().is_some_and(|parent| parent.name() == "worktrees");
        for child in children {
            self.paths += 1;
            let own = path.join(&child.name);
            match (child.name.as_bytes(), &child.body) {
                (b".git", Body::Symlink(target)) if leaves(target) => self.pointers.push((own, None)),
                (b".git", Body::File { .. }) => {
                    let text = read(store, &child)?;
                    let target = text.strip_prefix(b"gitdir:").map(<[u8]>::trim_ascii);
                    if target.is_some_and(leaves) {
                        self.pointers.push((own, None));
                    }
                }
                (b"gitdir", Body::File { .. })
                    if is_worktree_entry && leaves(read(store, &child)?.trim_ascii()) =>
                {
                    self.pointers.push((path.clone(), None))
                }
                (b"config", Body::File { .. }) if is_repository => {
                    let text = read(store, &child)?;
                    let points_away = |line: &&[u8]| {
                        line.split_once_str("=").is_some_and(|(key, value)| {
                            key.trim_ascii().eq_ignore_ascii_case(b"worktree")
                                && leaves(value.trim_with(|c| c.is_whitespace() || c == '"'))
                        })
                    };
                    let (dropped, kept): (Vec<&[u8]>, Vec<&[u8]>) =
                        text.lines_with_terminator().partition(points_away);
                    self.pointers.extend((!dropped.is_empty()).then(|| (own, Some(kept.concat()))));
                }
                (_, Body::Symlink(target)) if target.starts_with(b"/") => {
                    self.links.push((own, target.clone()))
                }
                (_, Body::File { .. }) => {
                    let text = python_environment::script(view, &own, &child)?;
                    self.python_scripts.extend(text.map(|text| (own, child.clone(), text)));
                }
                _ => self.visit(view, &own, &child)?,
            }
        }
        Ok(())
    }
}

/// Reads a file's contents. Returns no bytes if the file is too large to be one of git's settings files.
fn read(store: &Store, file: &Entry) -> Result<Vec<u8>> {
    match file.body {
        Body::File { content, size: size @ ..=MAX_GIT_FILE, .. } => {
            Ok(content.chunks(store, size)?.collect::<Result<Vec<_>>>()?.concat())
        }
        _ => Ok(Vec::new()),
    }
}
