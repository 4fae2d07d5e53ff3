//! Tests the reader against filesystems that e2fsprogs made and changed.

use std::fs;
use std::fs::File;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use belay_base::path::TreePath;
use belay_base::progress::Silent;
use belay_store::testing::{save, scratch_store};
use belay_tree::changes::{Change, walk_changes};
use belay_tree::files::Files;

use super::*;
use crate::format::import;

const IMAGE_BYTES: u64 = 64 << 20;

struct Fixture {
    directory: tempfile::TempDir,
    store: Arc<Store>,
    source: tempfile::TempDir,
}

impl Fixture {
    fn new(features: &str) -> Self {
        let (directory, store) = scratch_store();
        let source = tempfile::tempdir().unwrap();
        let root = source.path();
        fs::create_dir_all(root.join("a/b/many")).unwrap();
        fs::create_dir_all(root.join("quiet")).unwrap();
        (0..600)
            .for_each(|n| fs::write(root.join(format!("a/b/many/file number {n}")), n.to_string()).unwrap());
        fs::write(root.join("a/b/data"), (0..300_000_u32).flat_map(u32::to_le_bytes).collect::<Vec<_>>())
            .unwrap();
        fs::write(root.join("quiet/empty"), "").unwrap();
        // This file has more extents than fit in its inode.
        let sparse = File::create(root.join("sparse")).unwrap();
        (0..40).for_each(|n| sparse.write_all_at(b"island", n * 150_000).unwrap());
        symlink("a/b", root.join("short")).unwrap();
        symlink("x/".repeat(100), root.join("long")).unwrap();

        let fixture = Self { directory, store, source };
        File::create(fixture.image()).unwrap().set_len(IMAGE_BYTES).unwrap();
        fixture.run(
            "mke2fs",
            &[
                "-q",
                "-t",
                "ext4",
                "-b",
                "4096",
                "-O",
                features,
                "-d",
                fixture.source.path().to_str().unwrap(),
            ],
        );
        fixture.run("e2fsck", &["-fyD"]);
        fixture
    }

    fn image(&self) -> PathBuf {
        self.directory.path().join("image")
    }

    fn run(&self, tool: &str, arguments: &[&str]) -> String {
        let output =
            Command::new(Path::new("/sbin").join(tool)).args(arguments).arg(self.image()).output().unwrap();
        assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn debugfs(&self, script: &str) -> String {
        let path = self.directory.path().join("script");
        fs::write(&path, script).unwrap();
        self.run("debugfs", &["-w", "-f", path.to_str().unwrap()])
    }

    fn first_block_of(&self, path: &str) -> u64 {
        self.run("debugfs", &["-R", &format!("bmap {path} 0")]).trim().parse().unwrap()
    }

    fn disk(&self) -> Blocks {
        save(&self.store, |writer| {
            import(&File::open(self.image()).unwrap(), IMAGE_BYTES, &self.store, writer).unwrap()
        })
    }

    fn open(&self) -> Arc<Ext4> {
        Arc::new(Ext4::open(&self.store, self.disk()).unwrap())
    }

    fn diff(&self, old: &Arc<Ext4>, new: &Arc<Ext4>) -> Vec<(Change, String)> {
        let touched = Touched::between(old, new, &self.directory.path().join("index"));
        let quiet = |filesystem: &Ext4| {
            filesystem.child(&filesystem.root().unwrap(), "quiet".into()).unwrap().unwrap()
        };
        assert!(touched.is_same(&quiet(old), &quiet(new)), "an unchanged directory would be walked");
        let found = walk_changes(&files(old), &files(new), &|a, b| touched.is_same(a, b), &Silent).unwrap();
        found.files.into_iter().map(|file| (file.change, file.path.to_string())).collect()
    }
}

fn files(filesystem: &Arc<Ext4>) -> Files {
    Files { tree: Arc::<Ext4>::clone(filesystem), root: TreePath::machine_root() }
}

fn assert_same(files: &Files, node: &Node, source: &Path) {
    match node.kind {
        FileKind::Dir => {
            let mut children = files.list(node).unwrap();
            children.retain(|(name, _)| name != "lost+found");
            assert_eq!(children.len(), fs::read_dir(source).unwrap().count(), "{source:?}");
            children
                .iter()
                .for_each(|(name, child)| assert_same(files, child, &source.join(name.to_string())));
        }
        FileKind::Symlink => {
            assert_eq!(files.link_target(node).unwrap(), source.read_link().unwrap().to_str().unwrap())
        }
        _ => assert!(files.read(node, u64::MAX).unwrap() == fs::read(source).unwrap(), "{source:?}"),
    }
}

#[test]
fn every_file_reads_as_it_was_put_in() {
    for features in ["^64bit,^metadata_csum", "64bit,metadata_csum", "^extent,^64bit"] {
        let fixture = Fixture::new(features);
        let files = files(&fixture.open());
        assert_same(&files, &files.tree.root().unwrap(), fixture.source.path());
        let through_link = TreePath::machine_root().join("short/many/file number 7");
        assert_eq!(files.read_path(&through_link, 10).unwrap().unwrap(), b"7");
    }
}

#[test]
fn a_diff_finds_changes_that_leave_size_and_time_alone() {
    let fixture = Fixture::new("^metadata_csum");
    let first = fixture.open();
    let image = File::options().write(true).open(fixture.image()).unwrap();
    image.write_all_at(b"x", fixture.first_block_of("/a/b/data") * BLOCK as u64).unwrap();
    let second = fixture.open();
    assert_eq!(fixture.diff(&first, &second), [(Change::Modified, "/a/b/data".to_owned())]);

    fixture.debugfs("rm /sparse\nmkdir /a/new\nea_set /a/b/data user.note hello\n");
    let expected = [(Change::Metadata, "/a/b/data"), (Change::Added, "/a/new"), (Change::Removed, "/sparse")];
    assert_eq!(
        fixture.diff(&second, &fixture.open()),
        expected.map(|(change, path)| (change, path.to_owned()))
    );
}

#[test]
fn the_journal_is_replayed_as_e2fsck_would() {
    for features in ["^64bit,^metadata_csum", "64bit,metadata_csum"] {
        let fixture = Fixture::new(features);
        let checksums = if features.contains("^") { "" } else { "-c" };
        let block = fixture.first_block_of("/a/b/data");
        let payload = fixture.directory.path().join("payload");
        let escaped = [&[0xc0, 0x3b, 0x39, 0x98][..], &[7; BLOCK - 4]].concat();
        fs::write(&payload, [escaped, vec![8; BLOCK]].concat()).unwrap();
        let (payload, revoked, uncommitted) = (payload.display(), block + 1, block + 2);
        fixture.debugfs(&format!("jo {checksums}\njw -b {block},{revoked} {payload}\njw -r {revoked}\njw -b {uncommitted} -c {payload}\njc\n"));

        let read = || {
            files(&fixture.open())
                .read_path(&TreePath::machine_root().join("a/b/data"), u64::MAX)
                .unwrap()
                .unwrap()
        };
        let ours = read();
        assert_eq!(ours[3..6], [0x98, 7, 7]);
        fixture.run("e2fsck", &["-fy"]);
        assert!(ours == read(), "{features}");
    }
}

#[test]
fn a_scribbled_filesystem_gives_errors_and_no_panic() {
    let fixture = Fixture::new("^metadata_csum");
    let whole = fixture.open();
    let used = Blocks::zeros(whole.disk.count).changes_to(&fixture.store, whole.disk).unwrap();
    let mut noise = blake3::Hasher::new().finalize_xof();
    let mut next = |bound: usize| {
        let mut bytes = [0; 8];
        noise.fill(&mut bytes);
        usize::from_le_bytes(bytes) % bound
    };
    let refused = (0..150).filter(|_| {
        let index = used[next(80)].0;
        let mut block = whole.block(index).unwrap();
        (0..60).for_each(|_| block[next(BLOCK)] = next(256) as u8);
        let disk = save(&fixture.store, |writer| {
            whole.disk.with(&fixture.store, writer, &[(index, writer.put_block(&block).unwrap())]).unwrap()
        });
        Ext4::open(&fixture.store, disk)
            .and_then(|broken| {
                walk_changes(&files(&whole), &files(&Arc::new(broken)), &|_, _| false, &Silent)
            })
            .is_err()
    });
    assert!(refused.count() > 0);
}
