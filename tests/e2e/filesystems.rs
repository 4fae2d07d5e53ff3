//! Folders on filesystems other than the host's own. Mounting them takes root, or sudo.

use std::process::Command;

use belay_tests::{Outcome, World};

use crate::assert_has;

const BTRFS: &str = "truncate -s 2G disk; mkfs.btrfs -q disk; mount -o loop disk mounted";
const XFS: &str = "truncate -s 2G disk; mkfs.xfs -q disk; mount -o loop disk mounted";
/// As in Docker, a directory of the lower layer cannot be renamed.
const OVERLAY: &str = "mkdir -p layers; mount -t tmpfs none layers; mkdir layers/lower layers/upper layers/work
    mkdir -p layers/lower/app/src/deep layers/lower/app/docs; echo a > layers/lower/app/src/deep/a; echo b > layers/lower/app/docs/b
    mount -t overlay -o lowerdir=layers/lower,upperdir=layers/upper,workdir=layers/work,redirect_dir=off none mounted";
const EXFAT: &str = "truncate -s 64M disk; mkfs.exfat disk; mount -t exfat-fuse -o loop disk mounted";

/// Runs `script` in the directory that `mount` has mounted. The mount and all processes end with it.
#[track_caller]
fn on(mount: &str, script: &str) -> String {
    in_world(&World::new(), mount, script)
}

/// Like [`on`], once with each `sys`.
fn on_with_each_system(mount: &str, script: &str) -> [String; 2] {
    [World::new(), World::new().portable()].map(|world| in_world(&world, mount, script))
}

#[track_caller]
fn in_world(world: &World, mount: &str, script: &str) -> String {
    let mut command = Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    let environment = world.environment().into_iter().map(|(name, value)| format!("{name}={value}"));
    command.args(["env", "-i"]).args(environment).arg(format!("BELAY_BIN={}", world.program().display()));
    command.args(["unshare", "--mount", "--pid", "--fork", "--mount-proc", "bash", "--norc", "-euc"]);
    let whole = format!(
        "trap 'rm -rf $BELAY_HOME' EXIT; chmod 755 . ..; mkdir mounted; {{ {mount}; }} >&2; cd mounted; {script}"
    );
    command.arg(whole).arg(std::env::current_exe().unwrap()).current_dir(world.project());
    Outcome::of(&mut command).succeeded(script)
}

/// With the project and the store on that filesystem.
fn pass_the_core_tests(mount: &str) {
    let tests =
        "folder::a_wrecked folder::only folder::a_deleted rights::access restore::only undo::choices::";
    assert_has(
        &on(mount, &format!("chmod 1777 .; TMPDIR=$PWD \"$0\" --test-threads 1 {tests}")),
        " passed; 0 failed",
    );
}

#[test]
fn the_core_passes_on_btrfs() {
    pass_the_core_tests(BTRFS);
}

#[test]
fn the_core_passes_on_xfs() {
    pass_the_core_tests(XFS);
}

#[test]
fn the_core_passes_on_overlayfs() {
    pass_the_core_tests(OVERLAY);
}

#[test]
fn a_subvolume_is_saved_like_any_directory() {
    // The first file of each subvolume has the same inode number.
    let script = r#"mkdir app; cd app; btrfs -q subvolume create one; btrfs -q subvolume create two
        for name in one two; do echo same > $name/a; ln $name/a $name/b; done
        $BELAY -q sandbox create app --folder .; $BELAY -q exec -- rm -r one two; $BELAY -q undo -y
        echo more >> one/a; cat one/b two/a"#;
    assert_eq!(on(BTRFS, &script.replace("$BELAY -q", ">&2 $BELAY")), "same\nmore\nsame\n");
}

#[test]
fn a_directory_of_an_overlays_lower_layer_is_removed_and_replaced() {
    // The folder is first saved while the overlay has another lower layer, in which `src` is absent and `docs` a file.
    let script = r#"cd ..; umount mounted; mkdir -p layers/first/app; echo file > layers/first/app/docs
        layer() { mount -t overlay -o lowerdir=layers/$1,upperdir=layers/upper,workdir=layers/work,redirect_dir=off none mounted; }
        layer first; touch mounted/app/own; $BELAY sandbox create app --folder mounted/app >&2; umount mounted; layer lower
        for line in 'rewind app --to 0' 'redo app'; do $BELAY $line -y >&2; (cd mounted/app; find . -type f | sort | xargs); done"#;
    assert_eq!(on(OVERLAY, script), "./docs ./own\n./docs/b ./own ./src/deep/a\n");
}

#[test]
fn names_that_exfat_takes_as_one_go_back_as_they_were() {
    // FUSE remembers each spelling of a name for a second, even once the file is gone.
    let script = r#"mkdir app; cd app; mkdir Src; echo 1 > README.md; echo 2 > Src/a.c; echo 3 > Élan; echo 4 > Makefile
        rename() { mv $1 between; mv between $2; }; export -f rename
        look() { find . -type f | LC_ALL=C sort | xargs grep . | xargs; }
        $BELAY sandbox create app --folder . >&2
        $BELAY exec -- bash -c 'rename README.md readme.md; rename Src src; rename Élan élan; sleep 1.1; rm Makefile; echo 5 > MAKEFILE; echo 6 > src/b.c'
        for line in undo redo 'rewind --to 0' redo; do $BELAY $line -y >&2; look; done
        $BELAY watch --detach >&2; $BELAY checkpoint >&2; rename readme.md ReadMe.md; $BELAY checkpoint >&2
        $BELAY ls app --at @ --json | jq -r '.[].name' | xargs"#;
    let (old, new) = (
        "./Makefile:4 ./README.md:1 ./Src/a.c:2 ./Élan:3",
        "./MAKEFILE:5 ./readme.md:1 ./src/a.c:2 ./src/b.c:6 ./élan:3",
    );
    for printed in on_with_each_system(EXFAT, script) {
        assert_eq!(Vec::from_iter(printed.lines()), [old, new, old, new, "MAKEFILE ReadMe.md src élan"]);
    }
}

#[test]
fn a_fork_with_two_names_that_exfat_takes_as_one_is_refused_with_the_cause() {
    let script = r#"mkdir $HOME/app; touch $HOME/app/{README,readme}; $BELAY sandbox create app --folder $HOME/app >&2
        $BELAY fork app copy --folder copy 2>&1 || ls"#;
    let printed = on(EXFAT, script);
    assert_has(&printed, "cannot restore readme: the name is taken, or this filesystem takes it for another");
    assert_eq!(printed.lines().count(), 1, "{printed}");
}

/// It has no modes, links or attributes, so the other filesystems' tests cannot run there.
#[test]
fn the_core_passes_on_exfat() {
    let script = r#"mkdir app; cd app; export GIT_CONFIG_GLOBAL=$HOME/gitconfig; printf '[user]\nname=belay\nemail=belay@example.com\n[safe]\ndirectory=*' > $GIT_CONFIG_GLOBAL
        look() { find . -path ./.git -prune -o -type f ! -name shop.db -print0 | sort -z | xargs -0 md5sum; git log --format=%s; sqlite3 shop.db 'SELECT * FROM t'; }
        { git init -q; mkdir -p src/deep empty; seq 9 > src/deep/a; echo SECRET=1 > .env; head -c 3000000 /dev/urandom > large
        sqlite3 shop.db 'CREATE TABLE t (a); INSERT INTO t VALUES (1)'; git add src; git commit -qm first
        $BELAY sandbox create app --folder .; look > $HOME/before
        $BELAY exec -- sh -ec 'sed -i s/2/bad/ src/deep/a; rm -r .env empty; mv large moved; sqlite3 shop.db "DELETE FROM t"; git commit -qm second --allow-empty'
        look > $HOME/between; $BELAY exec -- sed -i s/8/later/ src/deep/a
        $BELAY undo --step 1 -y; } >&2; xargs < src/deep/a; cat .env; ls -d empty large; sqlite3 shop.db 'SELECT * FROM t'; git log --format=%s
        $BELAY rewind --to 1 -y >&2; look | diff - $HOME/between; rm -rf .git src
        $BELAY rewind --to 0 -y >&2; look | diff - $HOME/before; git fsck --no-dangling"#;
    assert_eq!(
        on_with_each_system(EXFAT, script),
        ["1 2 3 4 5 6 7 later 9\nSECRET=1\nempty\nlarge\n1\nfirst\n"; 2]
    );
}
