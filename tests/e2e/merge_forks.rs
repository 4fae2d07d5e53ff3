//! `belay apply FORK`, and diffs between sandboxes.

use belay_tests::{Terminal, World};
use serde_json::json;

use crate::inventory::{Times, inventory};
use crate::{assert_has, assert_refused, fields};

/// The repository `app`, with its fork `idea` beside it.
fn forked() -> World {
    let world = World::new();
    world.sh("seq 9 > list; echo old > gone; echo run > tool; sqlite3 app.db 'CREATE TABLE t (n INTEGER PRIMARY KEY)'; echo app.db > .gitignore");
    world.init_repository();
    world.track();
    world.run("fork app idea");
    world
}

#[test]
fn a_fork_merges_into_a_project_that_has_moved_on_and_that_is_undone() {
    let world = forked();
    world.sh("cd ../idea; sed -i s/2/two/ list; rm gone; mkdir new; echo 1 > new/file; chmod +x tool; sqlite3 app.db 'INSERT INTO t VALUES (1)'
        git commit -qam idea; echo evil > .git/hooks/pre-commit; mkdir target; printf 'Signature: 8a477f597d28d172789f06886806bc55' > target/CACHEDIR.TAG");
    world.sh("sed -i s/8/eight/ list; echo mine > mine; git add mine; git commit -qm mine; sqlite3 app.db 'INSERT INTO t VALUES (2)'");
    let look = || {
        world.sh("ls; tr -d '\\n' < list; git log --format=%s; sqlite3 app.db 'SELECT * FROM t'; stat -c %a tool; ls .git/hooks/pre-commit 2>&1 | cut -c 1-2")
    };
    let before = look();
    let preview = world.run("apply idea --dry-run");
    ["adds    new/", "removes gone", "changes ", "its commits and branches stay in idea"]
        .iter()
        .for_each(|part| assert_has(&preview, part));
    assert_refused(&world, "apply idea", "no terminal");
    assert_eq!(look(), before);

    let applied = world.json("apply idea -y");
    assert_eq!(fields(&json!([applied]), &["sandbox", "fork", "step", "complete"]), ["app idea 1 true"]);
    assert_eq!(look(), "app.db\nlist\nmine\nnew\ntool\n1two34567eight9mine\nstart\n1\n2\n755\nls\n");
    assert_eq!(fields(&world.json("step ls"), &["line", "state"]), ["belay apply idea ended"]);
    assert_eq!(world.json("blame list")[1]["step"], 1);
    assert_has(&world.run("apply idea -y"), "nothing new");

    // The fork changes the same line again. That is no conflict, since the project has the fork's earlier version.
    world.sh("sed -i s/two/deux/ ../idea/list");
    world.run("apply idea -y");
    assert_has(&look(), "1deux3");
    world.sh("echo later >> mine");
    world.run("undo --step 1 --step 2 -y");
    assert_eq!((look(), world.read("project/mine")), (before, "mine\nlater\n".to_owned()));
    world.run("apply idea -y");
    assert_has(&look(), "new\ntool\n1deux3");
    assert_eq!(world.json("log verify")["ok"], true);
}

#[test]
fn a_conflict_stops_an_apply_until_the_user_chooses() {
    let world = forked();
    world.sh("sed -i s/2/mine/ list; echo edited > gone; cd ../idea; sed -i s/2/theirs/ list; rm gone; echo 1 | tee a b");
    let before = inventory(&world.project(), Times::With);
    let refused = world.try_run("--json apply idea -y");
    let value: serde_json::Value = refused.stdout.parse().unwrap();
    assert_eq!((refused.code, &value["error"]["kind"]), (1, &json!("conflict")));
    assert_eq!(fields(&value["conflicts"], &["path"]), ["gone", "list"]);
    assert_refused(&world, "apply idea tool -y", "no change to apply at tool");
    assert_refused(&world, "apply app -y", "not a fork");
    assert_eq!(inventory(&world.project(), Times::With), before);

    world.run("apply idea a -y");
    assert_eq!(world.sh("ls a b 2>/dev/null || true"), "a\n");
    world.run("apply idea --keep gone --overwrite -y");
    assert_eq!(world.sh("sed -n 2p list; cat gone b"), "theirs\nedited\n1\n");
    world.run("undo -y");
    assert_eq!(world.sh("sed -n 2p list"), "mine\n");
}

#[test]
fn two_sandboxes_are_compared_on_the_command_line_and_in_the_dashboard() {
    let world = forked();
    world.sh("echo mine > mine; sed -i s/2/two/ ../idea/list");
    let changes = |line: &str| fields(&world.json(line)["files"], &["change", "path"]);
    assert_eq!(changes("diff app idea"), ["modified list", "removed mine"]);
    assert_eq!(changes("diff app:0 idea:now"), ["modified list"]);
    assert_has(&world.run("diff idea:now app:@ --patch"), "-two\n+2\n");
    assert_refused(&world, "diff app:7 idea:now", "no checkpoint");

    let mut dashboard = Terminal::open(&world, &[], (140, 30));
    dashboard.see(&["belay", "app"]).press("1 j").see(&["compared with app"]).see(&["+ two"]);
    dashboard
        .press("P")
        .see(&["Apply to app"])
        .see(&["changes list"])
        .press("\r")
        .see(&["applied idea to app"])
        .press("q");
    assert_eq!(dashboard.finish(), Some(0));
    assert_eq!(world.sh("sed -n 2p list; cat mine"), "two\nmine\n");
}

#[test]
fn a_machine_without_mounts_gets_its_forks_files_on_its_disk() {
    let world = World::with_image();
    world.run("sandbox create web");
    world.inside("web", "mkdir /app; cd /app; echo 0 | tee both theirs ours gone");
    world.run("fork web idea");
    world.inside("idea", "cd /app; echo idea | tee both theirs; rm gone; mkdir new; echo idea > new/file");
    world.inside("web", "cd /app; echo web | tee both ours");
    let look = || world.inside("web", "cd /app; grep -r . | sort | xargs");
    let before = look();
    assert_refused(&world, "apply idea -y", "/app/both: both have changed it");
    world.run("apply idea --keep /app/both -y");
    assert_eq!(look(), "both:web new/file:idea ours:web theirs:idea");
    assert_eq!(fields(&world.json("diff web idea -- /app")["files"], &["path"]), ["/app/both", "/app/ours"]);
    world.run("undo web -y");
    assert_eq!(look(), before);
}

#[test]
fn each_path_goes_on_from_where_it_was_last_applied_also_after_pruning() {
    let world = forked();
    let look = || world.sh("sed -n 3p list; ls debug note 2> /dev/null | xargs; cat tool");
    world.sh("echo mine > tool; cd ../idea; sed -i 3s/.*/v1/ list; touch debug note; echo theirs > tool");
    world.run("apply idea list debug -y");
    world.sh("sed -i 3s/.*/v2/ ../idea/list; rm ../idea/debug; $BELAY apply idea --keep tool -y");
    assert_eq!(look(), "v2\nnote\nmine\n");

    world.sh("rm note; for name in app idea; do for n in 1 2 3 4 5; do $BELAY checkpoint $name; done
        $BELAY sandbox retain $name --all-hours 0 --hourly-days 0 --daily-days 0 --guard-days 0 --last 1; $BELAY prune $name -y; done");
    world.sh("sed -i 3s/.*/3/ ../idea/list");
    assert_refused(&world, "apply idea -y", "tool");
    world.run("apply idea --keep tool -y");
    assert_eq!(look(), "3\n\nmine\n");
    world.run("apply idea note -y");
    assert_eq!(look(), "3\nnote\nmine\n");
}

#[test]
fn no_link_leads_from_a_fork_to_its_origin_or_back() {
    let world = World::new();
    world.sh("echo 1 > a; ln -s $PWD/a link");
    world.init_repository();
    world.track();
    world.run("fork app idea");
    world.sh("cd ../idea; echo 2 >> link; ln -s $PWD/a own; git worktree add -q tree");
    assert_eq!(world.read("project/a"), "1\n");
    assert_has(&world.sh("$BELAY apply idea -y 2>&1"), "tree/.git stays in idea");
    assert_eq!(
        world.sh("cat link; ls own tree/.git tree/a 2> /dev/null || true; test $(readlink link) = $PWD/a"),
        "1\n2\ntree/a\n"
    );
}

#[test]
fn a_forks_python_environment_installs_into_the_fork_and_imports_from_it() {
    let world = World::new();
    world.sh(
        "/usr/bin/python3 -m venv venv; touch own.py; echo $PWD > $(echo venv/lib/*/site-packages)/own.pth",
    );
    world.track();
    world.run("fork app idea");
    let look = |name: &str| {
        let paths = "pip --version; python -c 'import own; print(own.__file__)'";
        world
            .sh(&format!("cd /; . ~/{name}/venv/bin/activate; {paths}"))
            .matches(&format!("/{name}/"))
            .count()
    };
    assert_eq!(look("idea"), 2);
    world.sh("cd ../idea; echo >> venv/bin/pip; cp venv/bin/pip venv/bin/tool");
    assert_has(&world.sh("$BELAY apply idea -y 2>&1"), "venv/bin/tool stays in idea");
    assert_eq!(look("project"), 2);
}

#[test]
fn a_project_that_names_itself_through_a_link_is_not_written_from_its_fork() {
    let world = World::new();
    world.sh("ln -s project ../link; cd ../link; echo 1 > a; ln -s $PWD/a own; /usr/bin/python3 -m venv --without-pip $PWD/venv");
    world.track();
    world.sh("$BELAY fork app idea; echo 2 > ../idea/own");
    assert_eq!(world.sh("cat a; cd ..; . idea/venv/bin/activate; cat $VIRTUAL_ENV/../a"), "1\n2\n");
    world.sh("cd ../link; $BELAY exec -- rm $PWD/a");
    assert_eq!(world.json("step show app 1")["irreversible"], false);
}

#[test]
fn a_machine_with_a_mount_gets_the_disk_paths_that_are_named() {
    let world = World::with_image();
    world.run("sandbox create web --mount .:/work");
    world.inside("web", "mkdir /app; echo 0 > /app/kind");
    world.run("fork web idea");
    world.inside(
        "idea",
        "echo 1 | tee /work/a /etc/own.conf; cd /app; rm kind; mkdir kind; echo 1 > kind/file; chmod 700 .",
    );
    world.inside("web", "echo 0 > /app/ours");
    assert_has(&world.sh("$BELAY apply idea -y 2>&1"), "stay in idea");
    let look = || world.inside("web", "stat -c %a /app; grep -rs . /app /work /etc/own.conf | sort | xargs");
    let before = look();
    assert_eq!(world.json("apply idea /app /etc/own.conf -y")["complete"], true);
    assert_eq!(look(), "700\n/app/kind/file:1 /app/ours:0 /etc/own.conf:1 /work/a:1");
    assert_eq!(world.json("undo web -y")["command"], "belay apply idea /app /etc/own.conf");
    assert_eq!(look(), before);
}
