//! The home's history: diffs, undo, forks, checks and archives.

use belay_tests::{Terminal, World};

use super::{LIST, changes, container, home_of, real_home, step};
use crate::{assert_has, assert_refused, fields};

#[test]
fn a_step_in_the_middle_goes_back_alone_and_the_real_home_never_changes() {
    let world = container("mkdir -p other/src; echo 1 > other/src/a; seq 9 > notes");
    let before = real_home(&world);
    step(&world, "sed -i s/2/two/ ~/notes; rm -r ~/other; echo t > /tmp/t; echo p > made");
    step(&world, "sed -i s/8/eight/ ~/notes; mkdir ~/other; echo new > ~/other/b");
    assert_eq!(
        changes(&world, &world.json("step show app 1")),
        [
            "modified ~/notes",
            "removed ~/other",
            "removed ~/other/src",
            "removed ~/other/src/a",
            &format!("added {}/made", world.project().display()),
            "added /tmp/t"
        ]
    );
    assert_eq!(fields(&world.json("blame app ~/notes"), &["step"])[..3], ["null", "1", "null"]);
    assert_eq!(world.json("undo app --step 1 -y")["complete"], true);
    let look = "xargs < ~/notes; cat ~/other/*/a ~/other/b; ls . /tmp/t 2>/dev/null || true";
    assert_eq!(world.inside("app", look), "1 2 3 4 5 6 7 eight 9\n1\nnew\n.:");
    world.run("redo app -y");
    assert_eq!(world.inside("app", "xargs < ~/notes; ls ~/other"), "1 two 3 4 5 6 7 eight 9\nb");
    world.run("rewind app --to 0 -y");
    assert_eq!([home_of(&world, "app"), real_home(&world)], [&*before; 2]);
}

#[test]
fn a_diff_keeps_the_real_file_as_it_was_and_each_step_sees_the_hosts_edits() {
    let world = container("echo one > edited; echo one > live");
    assert_eq!(step(&world, "echo mine >> ~/edited; cat ~/live; ls ~"), "one\nedited\nlive\n");
    world.sh("cd; echo two > new; mv new live; echo two > edited; echo three > later");
    assert_eq!(step(&world, "cat ~/edited ~/live ~/later"), "one\nmine\ntwo\nthree\n");
    assert_has(&world.run("diff app --step 1 --patch"), "@@ -1 +1,2 @@\n one\n+mine\n");
    world.run("undo app -y");
    step(&world, "echo again >> ~/edited");
    assert_has(&world.run("diff app --step 3 --patch"), "@@ -1 +1,2 @@\n two\n+again\n");
    assert_has(&world.run("diff app --step 1 --patch"), "@@ -1 +1,2 @@\n one\n+mine\n");
    world.run("undo app -y");
    assert_eq!(world.inside("app", "cat ~/edited"), "two");
}

#[test]
fn a_file_that_was_only_touched_does_not_hide_the_hosts_edits() {
    let world = container("echo 1 | tee touched > open; git init -qb main lib; cd lib; git config user.name belay; git config user.email belay@example.com
echo 1 > a; git add a; git commit -qm a");
    world.run("exec app --detach -- bash -c 'exec 3>> ~/open; until test -e go; do sleep 0.05; done; echo mine >&3; rm go'");
    step(&world, "touch -d 2001-01-01 ~/touched ~/lib/a; git -C ~/lib status");
    assert_eq!(step(&world, "date -r ~/touched +%Y"), "2001\n");
    world.sh("cd; echo 2 | tee touched > open; cd lib; echo 1 > b; git add b; git commit -qm b");
    assert_eq!(
        step(
            &world,
            "cat ~/touched; cd ~/lib; echo 1 > c; git add c; git commit -qm c; git ls-tree --name-only HEAD"
        ),
        "2\na\nb\nc\n"
    );
    // A copy that a program holds open stays, since the program may still write to it.
    assert_eq!(step(&world, "touch go; while test -e go; do sleep 0.05; done; cat ~/open"), "1\nmine\n");
}

#[test]
fn files_are_copied_in_and_out() {
    let world = container("mkdir dotfiles; echo 1 > dotfiles/rc; ln -s dotfiles/rc .rc");
    world.sh("mkdir -p ../tmp/in/deep; echo 2 > ../tmp/in/deep/a; $BELAY cp ../tmp/in app:/tmp/in; $BELAY cp ../tmp/in/deep/a app:~/.rc");
    world.run("cp app:/tmp/in ../tmp/out");
    assert_eq!(
        [world.inside("app", "cat ~/dotfiles/rc"), world.sh("cat ../tmp/out/deep/a ~/.rc")],
        ["2", "2\n1\n"]
    );
}

#[test]
fn a_large_deleted_tree_is_not_read_and_comes_back_whole() {
    let world = container(
        "mkdir -p big/many; echo small > big/readme; head -c 20M /dev/urandom > big/video; cd big/many; seq 2000 | xargs touch",
    );
    let before = real_home(&world);
    step(&world, "rm -r ~/big/many/7");
    step(&world, "rm -r ~/big");
    step(&world, "mkdir -p ~/big/many; echo mine > ~/big/many/1");
    assert_eq!(
        changes(&world, &world.json("step show app 2")),
        [
            "removed ~/big",
            "removed ~/big/many",
            "removed ~/big/many/[unlisted files]",
            "removed ~/big/readme",
            "removed ~/big/video"
        ]
    );
    assert!(world.json("status app")["store_bytes"].as_u64().unwrap() < 1 << 20);
    world.run("undo app --step 2 -y");
    assert_eq!(
        world.inside("app", "cd ~/big; ls many | wc -l; cat many/1 readme; stat -c %s video"),
        "1999\nmine\nsmall\n20971520"
    );
    world.run("rewind app --to 0 -y");
    assert_eq!(home_of(&world, "app"), before);
}

#[test]
fn what_replaces_files_that_were_too_large_to_read_stays_and_is_applied() {
    let world = container(
        "mkdir emptied refilled; seq 301 | sed 'h; s,^,emptied/,p; g; s,^,refilled/,' | xargs touch; head -c 5M /dev/zero > video",
    );
    step(&world, "cd; rm -r emptied refilled video");
    // Unpacking an archive gives files such old times.
    let made = step(
        &world,
        &format!(
            "cd; mkdir emptied refilled; echo mine | tee refilled/1 > video; touch -d 2001-01-01 refilled/1 video; {LIST}"
        ),
    );
    assert_eq!(home_of(&world, "app"), made.trim());
    world.run("apply app -y");
    assert_eq!([real_home(&world), home_of(&world, "app")], [made.trim(); 2]);
}

#[test]
fn programs_that_hold_files_and_directories_see_an_undo_too() {
    let world = container("mkdir -p d/e; echo real > d/f");
    let holder = "cd ~/d/e; exec 3< ~/d/f 4< ~/.bashrc; exec sleep 1000";
    world.run(&format!("exec app --detach -- bash -c '{holder}'"));
    let before = home_of(&world, "app");
    for edit in [
        "echo more >> ~/d/f; echo more >> ~/.bashrc",
        "echo new > ~/d/e/g",
        "rm -r ~/d",
        "rm -r ~/d; mkdir ~/d",
    ] {
        step(&world, edit);
        let after = home_of(&world, "app");
        for (line, wanted) in [("undo", &before), ("redo", &after), ("undo", &before)] {
            assert_eq!(world.json(&format!("{line} app -y"))["warnings"], serde_json::json!([]));
            assert_eq!(home_of(&world, "app"), *wanted, "{line} of {edit}");
        }
    }
    // What is written after all that still reaches the layer.
    step(&world, "echo last >> ~/d/f");
    assert_eq!(world.run("cat app ~/d/f"), "real\nlast\n");
    assert_eq!(fields(&world.json("ps app"), &["command"]), ["sleep 1000"]);
}

#[test]
fn git_and_sqlite_in_the_home_go_back_sound() {
    let world = container(
        "git init -qb main other; cd other; git config user.name belay; git config user.email belay@example.com
        seq 3 > a; git add a; git commit -qm first; git gc -q; sqlite3 ~/app.db 'CREATE TABLE t (n); INSERT INTO t VALUES (1), (2)'",
    );
    step(
        &world,
        "cd ~/other; echo 4 >> a; git commit -qam second; sqlite3 ~/app.db 'DELETE FROM t WHERE n = 1'",
    );
    step(&world, "cd ~/other; git branch mine HEAD~1; sqlite3 ~/app.db 'INSERT INTO t VALUES (3)'");
    world.run("undo app --step 1 -y");
    let look = "cd ~/other; git fsck --no-dangling; git log --format=%s%d; git status -s; sqlite3 ~/app.db 'SELECT n FROM t ORDER BY n'";
    assert_eq!(world.inside("app", look), "first (HEAD -> main, mine)\n1\n2\n3");
}

#[test]
fn a_linked_worktree_commits_to_its_repository_and_that_is_undone() {
    let world = World::for_containers("");
    world.sh("cd; git init -qb main repo; cd repo; git config user.name belay; git config user.email belay@example.com
        git commit -qm first --allow-empty; git worktree add -q ../side -b side; $BELAY sandbox create app --container ../side");
    step(&world, "echo 1 > a; git add a; git commit -qm second; echo mine > ../repo/scribble");
    assert_eq!(world.sh("cd ~/repo; git log --format=%s side; ls"), "second\nfirst\n");
    world.run("undo app -y");
    assert_eq!(world.sh("cd ~/side; git log --format=%s; git status -s"), "first\n");
    world.run("fork app copy");
    assert_eq!(world.inside("copy", "ls -A"), "");
}

#[test]
fn a_fork_a_check_and_an_import_have_the_home_of_their_moment() {
    let world = container("echo 0 > setting; mkdir gone; echo 1 > gone/a");
    for script in
        ["echo 1 > ~/setting; rm -r ~/gone; echo p > made", "echo bad > ~/setting", "echo q >> made"]
    {
        step(&world, script);
    }
    let home = home_of(&world, "app");
    let found = world.json("bisect app --good 0 -- sh -c '! grep bad ~/setting'");
    assert_has(&found.to_string(), "echo bad");
    world.run("fork app copy --from 1");
    assert_eq!(
        world.inside("copy", "cat ~/setting made; echo fork | tee made > ~/setting; ls ~; pwd"),
        format!("1\np\nsetting\n{}", world.project().display())
    );
    world.run("rewind copy --to 0 -y");
    assert_eq!(
        [world.inside("copy", "cat made"), home_of(&world, "app"), world.sh("cat made")],
        ["p", &home, "p\nq\n"]
    );

    world.run("export app ../tmp/app.belay");
    world.run("sandbox rm app -y");
    // Another user, with a home of their own, opens the archive.
    world.sh("mkdir ../tmp/other; echo theirs > ../tmp/other/own; HOME=$(realpath ../tmp/other) $BELAY import ../tmp/app.belay --folder ../imported");
    assert_eq!(world.inside("app", "cat ~/setting ~/own made"), "bad\ntheirs\np\nq");
    world.run("undo app --step 2 -y");
    assert_eq!(world.inside("app", "cat ~/setting"), "1");
    assert_eq!(world.json("check")["ok"], true);
    ["app", "copy"].iter().for_each(|name| _ = world.run(&format!("sandbox rm {name} -y")));
    assert_eq!(world.sh("ls ../store/mounts; cat ../imported/made"), "p\nq\n");
}

#[test]
fn forget_and_retention_reach_the_home() {
    let world = container("echo old-secret-text > token.txt");
    step(&world, "echo new-secret-text > ~/token.txt");
    step(&world, "rm ~/token.txt; echo 1 > ~/a");
    world.run("forget app ~/token.txt -y");
    assert_eq!(world.try_run("search app secret-text --all").stdout, "");
    step(&world, "echo 2 > ~/a");
    world.run("sandbox retain app --all-hours 0 --hourly-days 0 --daily-days 0 --last 1");
    world.run("prune -y");
    assert_eq!(
        [world.json("check")["ok"].to_string(), world.inside("app", "cat ~/a; ls ~")],
        ["true", "2\na"]
    );
}

#[test]
fn a_home_with_a_mount_inside_it_works() {
    let world = World::for_containers(
        "mkdir -p .cache/doc data other; mount -t tmpfs -o mode=777 none .cache/doc; echo mounted > .cache/doc/a",
    );
    world.sh("cd; mkdir .ssh; echo key > .ssh/id; echo 1 | tee data/a other/a > .cache/plain; ln -s data link; head -c 9M /dev/zero > large");
    world.run("sandbox create app --container .");
    let (before, real) = (home_of(&world, "app"), real_home(&world));
    assert_eq!(
        world.inside("app", "cd; cat .cache/doc/a .cache/plain link/a; ls -A"),
        "mounted\n1\n1\n.bashrc\n.cache\ndata\nlarge\nlink\nother"
    );
    step(&world, "cd; echo more | tee -a .bashrc .cache/plain .cache/doc/new data/a > new; rm other/a link");
    assert_eq!(world.json("step show app 3")["files"].as_array().unwrap().len(), 7);
    assert_eq!(real_home(&world), real);
    world.run("undo app -y");
    assert_eq!(home_of(&world, "app"), before);
    world.sh("cd; echo edited > .bashrc; mkdir later; echo 2 > later/a");
    assert_eq!(step(&world, "cd; echo 3 >> later/a; cat .bashrc later/a"), "edited\n2\n3\n");
    assert_eq!(world.sh("cat ~/later/a"), "2\n");
}

#[test]
fn the_users_own_shell_is_recorded_and_lives_through_an_undo() {
    let mut world = container("echo 'PS1=\"own> \"' >> .bashrc");
    world.set("SHELL", "/bin/bash");
    let mut shell = Terminal::open(&world, &["shell", "app"], (100, 30));
    shell.see(&["own>"]).press("cd; sleep 1000 & echo 1 > made; echo first $((1+1))\r").see(&["first 2"]);
    shell.press("echo second $((1+2))\r").see(&["second 3"]);
    assert_eq!(fields(&world.json("undo app -y")["processes"]["ended"], &["command"]), ["sleep 1000"]);
    shell.press("ls made; exit 7\r").see(&["No such file"]);
    assert_eq!(shell.finish(), Some(7));
    let steps = fields(&world.json("step ls app"), &["state", "exit_code", "line"]);
    assert_eq!(steps.last().unwrap(), "ended 7 ls made; exit 7");
}

#[test]
fn what_cannot_be_a_container_is_refused_by_name() {
    let world = container("echo 1 > file");
    for (flags, why) in [
        ("--container ~", "holds the home directory"),
        ("--container /tmp", "holds the home directory"),
        ("--container missing", "No such file"),
        ("--container . --share ~/file", "share its directory, or add :ro"),
        ("--container . --share ../store:ro", "belay's own"),
        ("--container . --share .", "overlaps"),
        ("--container . --hide .", "which the container works in"),
        ("--container . --memory 1G", "cannot be used with"),
        ("--gpu", "--container"),
    ] {
        assert_refused(&world, &format!("sandbox create other {flags}"), why);
    }
    assert_eq!(world.sh("ls ../store/mounts | wc -l"), "1\n");
    assert_refused(&world, "exec app --user root -- true", "every program runs as you");
    assert_refused(&world, "exec app -- sudo true", "use a machine");
    assert_refused(&world, "exec app -- apt-get install -y sl", "a machine can");
}
