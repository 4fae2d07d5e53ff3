//! `belay apply`: from a container's home to the real one.

use belay_tests::{Terminal, World};

use super::{changes, container, home_of, real_home, step};
use crate::{assert_has, assert_refused, fields};

#[test]
fn chosen_changes_are_previewed_applied_and_undone() {
    let world = container(
        "mkdir -p old/deep; echo KEY=1 > old/.env; (cd old/deep; seq 500 | xargs touch); echo 1 > same",
    );
    let before = real_home(&world);
    step(
        &world,
        "cd; echo more >> .bashrc; rm -r old; touch same; mkdir -p .local/bin .cache; echo 1 | tee .local/bin/{a,b} .cache/junk > /tmp/t",
    );
    assert_eq!(
        changes(&world, &world.json("apply app .local/bin/a --dry-run")["changes"]),
        ["added ~/.local", "added ~/.local/bin", "added ~/.local/bin/a"]
    );
    assert_refused(&world, "apply app", "-y");
    assert_refused(&world, "apply app /tmp/t -y", "is not in");
    assert_refused(&world, "apply app $PWD/a -y", "is live");
    assert_eq!(real_home(&world), before);

    world.run("apply app .local/bin/a ~/.bashrc -y");
    assert_eq!(world.sh("cd; ls .local/bin; tail -n1 .bashrc; ls"), "a\nmore\nold\nsame\n");
    step(&world, "cd; echo again >> .bashrc; rm -r .cache");
    assert_eq!(world.json("apply app -y")["complete"], true);
    assert_eq!(real_home(&world), home_of(&world, "app"));
    assert_has(&world.run("apply app -y"), "nothing to apply");

    let applies = Vec::from_iter(
        fields(&world.json("step ls app"), &["step", "line"])
            .into_iter()
            .filter(|line| line.contains("belay apply")),
    );
    applies
        .iter()
        .rev()
        .for_each(|line| _ = world.run(&format!("undo app --step {} -y", line.split(' ').next().unwrap())));
    assert_eq!(real_home(&world), before);
    assert_eq!(world.inside("app", "tail -n1 ~/.bashrc"), "again");
    let removed = world.try_run("sandbox rm app -y");
    assert_has(&removed.stderr, "never applied to the real home");
    assert_has(&removed.stderr, "home/.bashrc");
}

#[test]
fn an_apply_stops_at_real_files_that_have_changed_and_never_writes_hidden_ones() {
    let world = container(
        "mkdir -p many .config/gh .config/tool; (cd many; seq 500 | xargs touch); echo 1 | tee .config/gh/hosts.yml .config/tool/a > gone",
    );
    step(
        &world,
        "cd; echo mine | tee -a .bashrc gone > new; rm -r many .config; mkdir .ssh .claude; echo 1 | tee .ssh/authorized_keys > .claude/settings.json",
    );
    world.sh("cd; sleep 0.05; echo theirs | tee -a .bashrc many/7 > new; rm gone");
    let before = real_home(&world);
    let refused = world.try_run("--json apply app -y");
    let conflicts = fields(
        &serde_json::from_str::<serde_json::Value>(&refused.stdout).unwrap()["conflicts"],
        &["reason"],
    );
    assert_eq!((refused.code, conflicts.len(), real_home(&world)), (1, 4, before.clone()), "{refused:?}");

    let applied = world.try_run("apply app --overwrite -y");
    assert_eq!(applied.code, 3);
    assert_has(&applied.stderr, ".ssh (the real one is hidden from the container)");
    assert_eq!(
        world.sh("cd; find . -type f | sort; cat new"),
        "./.bashrc\n./.config/gh/hosts.yml\n./gone\n./new\nmine\n"
    );

    // Only the user may change the real home, even by an undo.
    let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"sandbox_undo","arguments":{"step":2}}}"#;
    assert_has(&world.inside("app", &format!("echo '{call}' | belay mcp serve")), "only the user may");
    world.run("undo app --step 2 -y");
    assert_eq!(real_home(&world), before);
}

#[test]
fn the_dashboard_applies_after_a_preview() {
    let world = container("");
    step(&world, "echo mine >> ~/.bashrc; echo 1 > ~/new");
    world.sh("echo theirs >> ~/.bashrc");
    let mut dashboard = Terminal::open(&world, &[], (140, 36));
    dashboard
        .see(&["P apply"])
        .press("P")
        .see(&["Apply app to the real home"])
        .see(&["conflict in"])
        .press("\r\t")
        .see(&["[x] overwrite"]);
    assert_eq!(world.sh("ls ~"), "");
    dashboard.press("\r").see(&["applied 2 files to the real home"]);
    assert_eq!(world.sh("tail -qn1 ~/.bashrc ~/new"), "mine\n1\n");
    dashboard
        .see(&["belay apply"])
        .press("u")
        .see(&["in the real home"])
        .press("\r")
        .see(&["took back"])
        .press("q");
    assert_eq!((dashboard.finish(), world.sh("tail -n1 ~/.bashrc; ls ~")), (Some(0), "theirs\n".to_owned()));
}

#[test]
fn what_was_applied_follows_the_host_again_and_outlasts_a_rewind() {
    let world = container(
        "mkdir gone private dotfiles; echo 1 | tee edited gone/a moved > dotfiles/rc; ln -s dotfiles/rc .rc",
    );
    step(
        &world,
        "cd; echo 2 | tee -a edited >> .rc; rm -r gone; mkdir -p made/deep; echo 3 > made/deep/a; chmod 700 private; mv moved there",
    );
    assert_eq!(
        changes(&world, &world.json("apply app ~/.rc --dry-run")["changes"]),
        ["modified ~/dotfiles/rc"]
    );
    assert_eq!(world.run("cat app ~/.rc"), "1\n2\n");
    assert_refused(&world, "cat app ~/.bashrc", "never changed it");
    assert_refused(&world, "apply app -y", "private (a directory's own mode; use `chmod 700`)");
    world.sh("chmod 700 ~/private");

    let before = real_home(&world);
    assert_refused(&world, "rewind app --to 0 -y", "the real home has it too, until you undo step 2");
    assert_eq!(
        (real_home(&world), fields(&world.json("step ls app"), &["undone"]).join(" ")),
        (before, "true false".to_owned())
    );
    world.run("redo app -y");

    world.sh("cd; echo host >> edited; mkdir gone; echo host > gone/b; rm -r made");
    step(&world, "true");
    assert_eq!(home_of(&world, "app"), real_home(&world));
    step(&world, "echo mine >> ~/edited");
    world.run("apply app -y");
    assert_eq!(world.sh("cat ~/edited"), "1\n2\nhost\nmine\n");
}

#[test]
fn beside_a_mount_an_undone_apply_leaves_the_container_its_files() {
    let world = World::for_containers("mkdir -p mnt/data; mount -t tmpfs -o mode=777 none mnt/data");
    world.run("sandbox create app --container .");
    step(&world, "mkdir ~/made; echo 1 > ~/made/a");
    world.run("apply app -y");
    step(&world, "true");
    world.run("undo app --step 2 -y");
    assert_eq!([world.sh("ls ~"), step(&world, "ls ~/made")], ["mnt\n", "a\n"]);
    world.run("undo app --step 1 -y");
    assert_eq!(step(&world, "ls ~"), "mnt\n");
}
