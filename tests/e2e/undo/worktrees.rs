//! Git worktrees: beside the folder, below it, and as the folder itself.

use belay_tests::World;

use super::git::state;
use super::{assert_conflict, undo_step};
use crate::{assert_has, fields};

/// The project has `main` checked out, and `../feature` has `feature`. Each has a commit of its own.
fn with_linked_worktree() -> World {
    let world = World::new();
    world.sh("echo 1 > a; echo trees > .gitignore");
    world.init_repository();
    world.sh("git worktree add -q ../feature -b feature; echo main > a; git commit -qam main
        cd ../feature; echo feature > a; git commit -qam feature");
    world
}

/// For each worktree, its last commit and what is not committed.
fn tips(world: &World) -> String {
    state(world);
    world.sh("for tree in . ../feature; do git -C $tree log -1 --format=%s; git -C $tree status -s; done | xargs").trim().to_owned()
}

#[test]
fn a_repository_with_a_linked_worktree_is_protected_like_any_other() {
    for line in [
        "rm -rf .git/objects",
        "rm -rf .git",
        "git reset -q --hard HEAD~1",
        "rm -r .git/worktrees",
        "git worktree remove ../feature",
        "git update-ref -d refs/heads/feature",
    ] {
        let world = with_linked_worktree();
        world.track();
        world.conversation("one").run(line);
        world.run("undo -y");
        assert_eq!(tips(&world), "main feature", "{line}");
    }
}

#[test]
fn a_commit_in_another_worktree_during_a_step_is_not_that_steps() {
    for line in ["undo -y", "rewind --to 0 -y", "restore . . --from 0 -y"] {
        let world = with_linked_worktree();
        world.track();
        let agent = world.conversation("one");
        let call = agent.begin("git reset -q --hard HEAD~1").perform();
        world.sh("cd ../feature; echo other > a; git commit -qam other");
        call.end();
        world.run(line);
        assert_eq!(tips(&world), "main other", "{line}");
    }
}

#[test]
fn a_stash_a_tag_and_a_branch_from_another_worktree_are_not_the_steps() {
    for line in ["npm test", "git fetch; make"] {
        let world = with_linked_worktree();
        world.track();
        let agent = world.conversation("one");
        let call = agent.begin(line);
        world.sh("echo step > a; cd ../feature; echo precious > a; git stash -q
            git switch -qc side; git commit -q --allow-empty -m side; git switch -q feature");
        if line == "npm test" {
            world.sh("git -C ../feature tag v1");
        }
        call.end();
        let refs = world.sh("git for-each-ref; git stash list");
        world.run("undo -y");
        assert_eq!(
            [world.sh("git for-each-ref; git stash list"), world.sh("cat a")],
            [refs, "main\n".into()]
        );
    }
}

#[test]
fn a_sandbox_in_a_linked_worktree_moves_its_own_branch_and_the_refs_of_its_steps_and_no_others() {
    for line in ["undo -y", "rewind --to 0 -y"] {
        let world = with_linked_worktree();
        world.sh("git branch old; $BELAY sandbox create tree --folder ../feature");
        world.conversation_in("one", "feature").run("git reset -q --hard HEAD~1; git branch -D old");
        world.sh("echo other > a; git commit -qam other; git branch mine
            git reflog expire --expire=now --all; git gc -q --prune=now");
        world.sh(&format!("cd ../feature; $BELAY {line}"));
        assert_eq!(tips(&world), "other feature", "{line}");
        assert_eq!(
            world.sh("git branch --format='%(refname:short)' | xargs"),
            "feature main mine old\n",
            "{line}"
        );
    }
}

#[test]
fn an_undo_typed_in_a_nested_worktree_takes_back_that_worktrees_last_step() {
    let world = with_linked_worktree();
    world.track();
    world.sh("git worktree add -q trees/x -b x; git worktree add -q trees/y -b y");
    let [x, y] = ["x", "y"].map(|name| world.conversation_in(name, &format!("project/trees/{name}")));
    world.conversation("top").write("a", "top\n");
    // At the same time, and neither says what it writes.
    let calls = [&x, &y].map(|agent| agent.begin("sh -c 'pwd > $0; git commit -qam $(basename $PWD)' a"));
    calls.map(|call| call.perform()).into_iter().for_each(|call| call.end());
    let look = || {
        world.sh("for tree in x y; do git log -1 --format=%s $tree; git -C trees/$tree status -s; done | xargs; cat a")
    };

    world.sh("cd trees/x; $BELAY undo -y");
    assert_eq!(look(), "main y\ntop\n");
    assert_eq!([x.news().is_empty(), y.news().is_empty()], [false, true]);
    assert_has(&world.sh("cd trees/x; ! $BELAY undo -y 2>&1"), "this worktree has no step to take back");
    world.run("undo -y");
    assert_eq!(look(), "main y\nmain\n");
}

#[test]
fn a_worktree_that_a_step_added_goes_again_unless_it_has_been_used() {
    for place in ["trees/new", "../new"] {
        let world = with_linked_worktree();
        world.track();
        let (before, agent) = (state(&world), world.conversation("one"));
        agent.run(&format!("git worktree add -q {place} -b new"));
        world.run("undo -y");
        assert_eq!(
            state(&world) + &world.sh(&format!("test ! -e {place}; git worktree list | wc -l")),
            before + "2\n"
        );
        world.run("redo -y");
        world.sh(&format!("touch {place}/untracked"));
        assert_conflict(&world, "worktree add", "would be left without their repository");
        world.sh(&format!("git -C {place} commit -q --allow-empty -m used"));
        assert_conflict(&world, "worktree add", "branch new has moved since");
    }
}

#[test]
fn an_agent_that_enters_a_new_worktree_is_protected_there_without_another_init() {
    let world = with_linked_worktree();
    world.track();
    let agent = world.conversation("one");
    agent.run("git worktree add -q ../new -b new");
    agent.move_to("new");
    world.sh("echo precious > ../new/untracked");
    agent.run("git clean -qf; git reset -q --hard HEAD~1");
    assert_eq!(fields(&world.json("sandbox ls"), &["name"]), ["app", "new"]);
    assert_eq!(
        world.sh("cd ../new; $BELAY undo -y >&2; cat untracked; git log -1 --format=%s"),
        "precious\nmain\n"
    );
    assert_has(&agent.news(), "git clean");

    agent.move_to("project");
    agent.write("a", "back\n");
    undo_step(&world, "Write a", "");
    assert_eq!(tips(&world), "main feature");
}
