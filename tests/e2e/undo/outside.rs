//! Steps that write outside the folder.

use belay_tests::World;

use crate::{assert_has, fields};

fn home() -> World {
    let world = World::new();
    world.sh("cd; echo old > .bashrc; mkdir -p notes/deep .ssh .aws; echo old > notes/deep/a
        echo private-key-text | tee .ssh/id_ed25519 .aws/credentials .netrc notes/.env.key > notes/deploy.pem");
    world.track();
    world
}

#[test]
fn a_path_that_a_step_names_is_saved_and_goes_back() {
    let look = "cd; grep -rs '' .bashrc notes/deep .gitconfig || true; ls -A | xargs";
    for line in [
        "echo new >> ~/.bashrc",
        "sed -i s/old/new/ $HOME/.bashrc",
        "rm -r ../notes/deep",
        "mv ~/.bashrc .",
        "mkdir -p ~/made/deep",
        "git config --global user.name new",
    ] {
        let world = home();
        let (before, agent) = (world.sh(look), world.conversation("one"));
        agent.run(line);
        let after = world.sh(look);
        assert_has(&world.run("step show 1"), "outside the folder");
        assert_has(&world.run("undo --dry-run"), "outside the folder");
        world.run("undo -y");
        assert_eq!(world.sh(look), before, "{line}");
        world.run("redo -y");
        assert_eq!(world.sh(look), after, "{line}");
    }
}

#[test]
fn an_edit_tool_outside_is_merged_with_the_users_later_edit() {
    let world = home();
    world.sh("seq 5 > ~/.bashrc");
    world.conversation("one").write("../.bashrc", "bad\n2\n3\n4\n5\n");
    world.sh("echo mine >> ~/.bashrc");
    world.run("undo -y");
    assert_eq!(world.read(".bashrc"), "1\n2\n3\n4\n5\nmine\n");
}

#[test]
fn a_credential_is_never_saved_and_its_loss_is_not_called_undone() {
    let world = home();
    let agent = world.conversation("one");
    ["rm -r ~/.ssh", "echo new > ~/.aws/credentials", "rm ~/.netrc", "rm -r ../notes"]
        .iter()
        .for_each(|line| agent.run(line));
    let outcome = world.try_run("undo -y");
    assert_eq!(outcome.code, 3, "{outcome:?}");
    assert_has(&outcome.stderr, "deploy.pem");
    assert_eq!(world.sh("cd; find notes -type f"), "notes/deep/a\n");
    assert_eq!(fields(&world.json("step ls"), &["irreversible"])[..3], ["true"; 3]);
    assert_has(&world.try_run("undo -y").stderr, "cannot be undone");
    world.run("export app ../all.belay");
    let archive = std::fs::read(world.path("all.belay")).unwrap();
    assert!(!bstr::ByteSlice::contains_str(&archive[..], "private-key-text"));
    world.sh("! grep -ra private-key-text ../store");
}

#[test]
fn a_step_that_is_known_to_write_elsewhere_does_not_read_as_having_changed_nothing() {
    let world = home();
    let agent = world.conversation("one");
    let lines = [
        "pip install --user rich",
        "npm i -g tsx",
        "pipx install ruff",
        "uv tool install ruff",
        "cargo install just",
        "go install example.com/tool@latest",
        "npm link",
        "git -C ../other commit -am x",
    ];
    for (number, line) in (1..).zip(lines) {
        agent.begin(line).end();
        let shown = world.run(&format!("step show {number}"));
        assert_has(&shown, "acted outside the sandbox");
        assert!(!shown.to_lowercase().contains("no file"), "{shown}");
    }
}

#[test]
fn a_directory_that_is_too_large_is_not_saved_and_the_step_is_marked() {
    let world = home();
    world.sh("mkdir ../large; truncate -s 65M ../large/file");
    world.conversation("one").run("rm -r ../large");
    assert_eq!(fields(&world.json("step ls"), &["irreversible"]), ["true"]);
    assert_has(&world.try_run("undo -y").stderr, "what it did elsewhere cannot be undone");
    world.sh("mkdir ../large; truncate -s 65M ../large/file");
    world.conversation("one").run("rm -r ../large; touch here");
    assert_has(&world.try_run("undo -y").stderr, "/large is outside the folder and was not saved");
}

#[test]
fn a_path_that_a_step_makes_too_large_to_save_is_named() {
    let world = home();
    world.conversation("one").run("touch a; truncate -s 100M ~/.bashrc; echo more >> ~/.bashrc");
    let plan = world.try_run("undo --dry-run");
    assert_has(&(plan.stdout + &plan.stderr), ".bashrc");
}
