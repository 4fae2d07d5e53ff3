//! What a folder's checkpoints keep, and what a rewind leaves alone.

use std::fs;
use std::os::unix::fs::MetadataExt;

use belay_tests::World;

use crate::inventory::{Times, inventory};
use crate::{assert_has, fields};

pub(crate) const GIT: &str =
    "git -c user.name=belay -c user.email=belay@localhost -c init.defaultBranch=main -c gc.auto=0";

fn wreck_and_rewind(world: &World) {
    world.sh(&format!(
        r#"{GIT} init -q; printf '.env\nnode_modules\n' > .gitignore; echo code > main.c; git add .; {GIT} commit -qm first
        echo SECRET=1 > .env; chmod 600 .env
        mkdir -p node_modules/left/lib node_modules/.bin empty/er shared locked/in
        echo '{{"name":"left","version":"1.0.0"}}' > node_modules/left/package.json
        ln -s ../left/lib node_modules/.bin/left; ln -s /nowhere dangling; ln main.c shared/hard; mkfifo pipe
        for name in 日本語 ' leading' $'line\nbreak' $'\xff\xfe' -rf '*'; do head -c 3000 /dev/urandom > "./$name"; done
        head -c 3000000 /dev/urandom > large; truncate -s 50M holes; echo end >> holes
        chmod 2770 shared; echo x > locked/in/file; chmod 444 locked/in/file; chmod 555 locked/in locked
        touch -d '1999-12-31 23:59:58.123456789' main.c empty
        if [ $(id -u) = 0 ]; then chown -h 12:34 large dangling shared; chmod 4755 large; fi"#
    ));
    // POSIX has neither attributes nor holes.
    if !World::is_portable() {
        rustix::fs::setxattr(
            world.project().join("main.c"),
            "user.note",
            b"kept",
            rustix::fs::XattrFlags::empty(),
        )
        .unwrap();
    }
    if World::is_portable() || cfg!(target_os = "macos") {
        world.sh("echo none > holes");
    }
    let before = inventory(&world.project(), Times::With);
    world.track();

    let wreck = "chmod -R u+w .; rm -rf .git .env node_modules locked dangling shared/hard pipe ./-rf; chmod 700 shared; echo gone > main.c
                 rmdir empty/er; echo file > empty/er; rm holes; mkdir holes; echo new > holes/new; printf overwritten | dd of=large seek=9 conv=notrunc 2>&1";
    world.inside("app", wreck);
    let wrecked = inventory(&world.project(), Times::With);
    let changes = fields(&world.json("diff app")["files"], &["change", "kind", "path"]);
    for expected in [
        "removed file .env",
        "modified file large",
        "metadata dir shared",
        "removed file holes",
        "added dir holes",
    ] {
        assert!(changes.iter().any(|change| change == expected), "{expected} is not in {changes:?}");
    }

    assert_eq!(world.json("rewind app -y --exact-times")["saved"], "app-ckpt-1");
    assert_eq!(inventory(&world.project(), Times::With), before);
    world.run("redo app -y --exact-times");
    assert_eq!(inventory(&world.project(), Times::With), wrecked);
    world.run("rewind app -y");
    assert_eq!(world.json("diff app")["files"], serde_json::json!([]));
    world.sh("git fsck --strict; git diff --quiet; chmod -R u+w .");
}

#[test]
fn a_wrecked_project_comes_back_exactly() {
    wreck_and_rewind(&World::new());
}

#[test]
fn a_wrecked_project_comes_back_exactly_without_root() {
    wreck_and_rewind(&World::new().unprivileged());
}

#[test]
fn only_what_differs_is_touched_and_it_gets_the_current_time() {
    let world = World::new();
    world.sh("for n in $(seq 1000); do echo $n > $n; done; touch -d 2001-01-01 *");
    world.track();
    world.sh("echo changed > 500");
    let stamps = || {
        let stamp = |n: u32| {
            fs::metadata(world.project().join(n.to_string()))
                .map(|found| (found.ino(), found.mtime(), found.ctime_nsec()))
                .unwrap()
        };
        (1..=1000).map(stamp).collect::<Vec<_>>()
    };
    let mut before = stamps();
    world.run("rewind app -y");
    let mut after = stamps();
    assert!(after.remove(499).1 >= before.remove(499).1);
    assert_eq!(after, before);
    assert_eq!(world.sh("cat 500"), "500\n");
}

#[test]
fn what_is_left_out_is_named_and_left_alone() {
    let world = World::new().unprivileged();
    world.sh(r#"mkdir -p target .venv kept logs sub; echo 'Signature: 8a477f597d28d172789f06886806bc55' | tee target/CACHEDIR.TAG kept/CACHEDIR.TAG > .venv/CACHEDIR.TAG
        touch .venv/pyvenv.cfg; for path in target/a .venv/a kept/a logs/a sub/a.tmp later secret; do echo old > $path; done
        printf '\xef\xbb\xbf*.tmp\r\n' > sub/.belayignore; chmod 0 secret"#);
    let created = world.try_run("sandbox create app --folder . --exclude logs --include kept");
    for expected in ["(a cache directory): target", "(excluded): logs, sub/a.tmp", "(unreadable): secret"] {
        assert_has(&created.stderr, expected);
    }

    world.sh("chmod 600 secret; for path in target/a .venv/a kept/a logs/a sub/a.tmp later secret; do echo new > $path; done
              rm sub/.belayignore; echo later > .belayignore; mkdir -p fresh/logs; echo new | tee fresh/logs/a > fresh/b");
    let rewound = world.json("rewind app -y");
    assert_eq!(
        fields(&rewound["left_alone"], &["path"]),
        ["fresh/logs", "later", "logs", "secret", "sub/a.tmp", "target"]
    );
    assert_eq!(world.sh("cat target/a logs/a sub/a.tmp later secret fresh/logs/a"), "new\n".repeat(6));
    assert_eq!(world.sh("cat .venv/a kept/a; ls fresh"), "old\nold\nlogs\n");
}

#[test]
fn a_folder_may_hold_the_store_and_sockets() {
    let world = World::new();
    let _listener = std::os::unix::net::UnixListener::bind(world.path("socket")).unwrap();
    let created = world.try_run("sandbox create home --folder ..");
    assert_has(&created.stderr, "(belay's store): store");
    assert_has(&created.stderr, "(a socket or device): socket");
    world.sh("touch new");
    world.run("rewind home -y");
    assert_eq!(world.sh("ls . ../socket"), "../socket\n\n.:\n");
}

#[test]
fn the_preview_names_commits_outside_edits_and_other_sandboxes() {
    let world = World::new();
    world.sh(&format!("{GIT} init -q; mkdir web; echo 1 > web/a; git add .; {GIT} commit -qm first"));
    world.track();
    world.run("sandbox create inner --folder web");
    world.run("exec app -- sh -c 'echo 2 > web/a'");
    assert_eq!(world.json("rewind app --dry-run")["preview"]["outside_edits"], false);
    world.sh(&format!("{GIT} commit -qam second; echo results > web/out"));

    let preview = world.run("rewind app --dry-run");
    for expected in [
        "undoes 1 step: 2 files",
        "outside edits",
        "git branches",
        "shares these files with inner",
        "project only",
    ] {
        assert_has(&preview, expected);
    }
    world.run("exec inner -- sh -c 'echo theirs > b'");
    let saved = &world.json("rewind app -y")["saved"];
    assert_eq!(world.run(&format!("cat app web/b --at {saved}")), "theirs\n");
    assert_eq!(world.sh("git log --format=%s; ls web"), "first\na\n");
    world.run("redo app -y");
    assert_eq!(world.sh("git log --format=%s; cat web/out"), "second\nfirst\nresults\n");
}

#[test]
fn gits_own_data_stays_when_the_user_says_so() {
    let world = World::new();
    world.sh(&format!("{GIT} init -q; echo 1 > a; git add .; {GIT} commit -qm first"));
    world.track();
    world.sh(&format!("echo 2 > a; {GIT} commit -qam second"));
    assert_has(&world.try_run("rewind app -y --keep-git").stderr, "left alone: .git (git's own data");
    assert_eq!(world.sh("cat a; git log --format=%s"), "1\nsecond\nfirst\n");
}

#[test]
fn a_deleted_root_is_recreated_and_a_moved_one_is_followed() {
    let world = World::new();
    world.sh("echo 1 > a");
    world.track();
    world.run("exec app -- sh -c 'rm -rf \"$PWD\"'");
    assert_has(&world.try_run("checkpoint app").stderr, "does not exist");
    world.run("rewind app -y");
    assert_eq!(world.sh("cat a"), "1\n");

    fs::rename(world.project(), world.path("moved")).unwrap();
    assert_has(&world.try_run("rewind app -y").stderr, "belay sandbox relocate app");
    assert!(!world.project().exists());
    world.run("sandbox relocate app moved");
    assert_eq!(world.run("cat app a"), "1\n");
    world.run("sandbox rm app -y");
    assert!(world.path("moved/a").exists());
}

#[test]
fn an_unmounted_root_is_not_taken_for_an_empty_one_and_mounts_below_are_left_out() {
    let world = World::new();
    let script = r#"mount -t tmpfs disk "$PWD"; cd "$PWD"; mkdir below; mount -t tmpfs other below; echo 1 > a
        "$BELAY" sandbox create app --folder . 2>&1; cd ..; umount -R project
        ! "$BELAY" checkpoint app 2>&1 && ! "$BELAY" rewind app -y 2>&1 && ls project"#;
    let printed = belay_tests::Outcome::of(world.command("unshare").args(["-Urm", "bash", "-ec", script]))
        .succeeded(script);
    assert_has(&printed, "(another filesystem): below");
    assert_eq!(printed.matches("is not mounted at").count(), 2, "{printed}");
}

#[test]
fn automatic_checkpoints_of_an_unchanged_folder_reuse_head() {
    let world = World::new();
    world.track();
    world.run("exec app -- true");
    world.run("exec app -- sh -c 'echo 1 > a'");
    world.run("checkpoint app");
    let listed = fields(&world.json("checkpoint ls app"), &["id", "cause", "parent", "head"]);
    assert_eq!(
        listed,
        [
            "app-ckpt-0 create null false",
            "app-ckpt-1 command app-ckpt-0 false",
            "app-ckpt-2 manual app-ckpt-1 true"
        ]
    );
}

#[test]
fn a_link_put_in_a_directorys_place_leads_no_write_outside() {
    let world = World::new();
    world.sh("mkdir sub ../outside; echo mine > sub/a; echo theirs > ../outside/a");
    world.track();
    world.sh("rm -r sub; ln -s ../outside sub");
    world.run("rewind app -y");
    assert_eq!(inventory(&world.path("outside"), Times::Without).len(), 2);
    assert_eq!(world.sh("cat sub/a ../outside/a"), "mine\ntheirs\n");
}

#[test]
fn a_root_whose_parent_was_renamed_is_not_built_again() {
    let world = World::new();
    world.sh("mkdir -p old/app");
    world.run("sandbox create app --folder old/app");
    world.sh("mv old new");
    assert_has(&world.try_run("rewind app -y").stderr, "project/new/app`");
    assert_eq!(world.sh("ls"), "new\n");
}

#[test]
fn a_rewind_changes_no_file_outside_through_a_hard_link() {
    let world = World::new();
    world.sh("echo same | tee ../shared > own; chmod 600 own; chmod 644 ../shared");
    world.track();
    world.sh("ln -f ../shared own");
    world.run("rewind app -y");
    assert_eq!(world.sh("ls -A; stat -c '%a %h' own ../shared"), "own\n600 1\n644 1\n");
}

#[test]
fn a_copy_follows_no_link_at_its_destination_and_replaces_nothing_unsaved() {
    let world = World::new();
    world.sh("mkdir out ../home; ln -s .. out/up; ln -s ../home away; echo secret > .belayignore; echo mine | tee secret > ../home/notes");
    world.track();
    world.run("cp app:out ../home");
    world.sh("rm out/up; mkdir out/up; echo theirs | tee out/up/notes > ../new");
    for line in ["cp app:out ../home", "cp ../new app:away/notes", "cp ../new app:secret"] {
        assert_eq!(world.try_run(line).code, 1, "{line}");
    }
    assert_eq!(world.sh("cat secret ../home/notes"), "mine\nmine\n");
    world.run("cp ../new app:deep/er/");
    assert_eq!(world.sh("cat deep/er/new"), "theirs\n");
}

#[test]
fn nested_repositories_submodules_and_odd_git_settings_neither_matter_nor_change() {
    let world = World::new();
    world.sh(r#"git config --global user.name belay; git config --global user.email belay@localhost
        git config --global core.fsmonitor 'touch ~/ran'; git config --global core.autocrlf true
        git config --global protocol.file.allow always; git config --global commit.gpgsign false
        start() { git init -q $1; echo $1 > $1/file; git -C $1 add file; git -C $1 commit -qm first; }
        start ../library; start .; start nested; git init -q --bare bare
        git submodule -q add ../library sub; echo '*' > .gitignore; rm -f ~/ran"#);
    let state = || inventory(&world.project(), Times::With);
    let before = state();
    world.track();
    assert_eq!(state(), before);
    world.sh("rm -rf nested sub/file .git/modules bare");
    assert!(fields(&world.json("diff app")["files"], &["path"]).contains(&"sub/file".to_owned()));
    world.run("rewind app -y --exact-times");
    assert_eq!((state(), world.path("ran").exists()), (before, false));
}
