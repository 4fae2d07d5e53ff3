//! A git repository as a unit: refs, objects, the index and the stash, with real git before and after.

use belay_tests::World;

use super::{assert_conflict, undo_step};
use crate::assert_has;

const PRUNE: &str =
    "git reflog expire --expire=now --expire-unreachable=now HEAD main; git gc -q --prune=now";

/// `main` has two commits, `old` has one of its own, and there is a tag and a stashed change.
fn repository() -> World {
    let world = World::new();
    world.sh("echo 1 | tee a b");
    world.init_repository();
    world.sh("git switch -qc old; echo old > b; git commit -qam old; git switch -q main; git tag -a v1 -m v1
        echo 2 > a; git commit -qam second; echo stashed > a; git stash -q");
    world.track();
    world
}

/// All that git shows of it. It must be sound.
pub(super) fn state(world: &World) -> String {
    assert_eq!(world.sh("git fsck --full --no-dangling 2>&1; find .git -name '*.lock'"), "");
    world.sh(
        "git for-each-ref; git stash list; git status -sb; git ls-files -s; git diff; git config -l --local",
    )
}

#[test]
fn each_git_command_goes_back_also_after_git_has_packed_and_pruned() {
    for line in [
        "git branch -D old",
        "git branch -m old new/name",
        "git tag -d v1; git tag v2",
        "git reset -q --hard HEAD~1",
        "git commit -q --amend -m other",
        "echo 3 > c; git add c; git commit -qm third",
        "git switch -q old",
        "git switch -q --detach v1",
        "git rebase -q old",
        "git merge -q --no-edit old",
        "git stash drop -q",
        "git stash pop -q",
        "git rm -q --cached a; git update-index --chmod=+x b",
        "git remote add origin ../nowhere; git update-ref refs/remotes/origin/main HEAD",
    ] {
        for later in ["true", PRUNE] {
            let world = repository();
            let before = state(&world);
            world.conversation("one").run(line);
            world.sh(later);
            let after = state(&world);
            world.run("undo -y");
            assert_eq!(state(&world), before, "{line}, then {later}");
            world.run("redo -y");
            assert_eq!(state(&world), after, "the redo of {line}, then {later}");
        }
    }
}

#[test]
fn a_wrecked_repository_comes_back() {
    for line in [
        "rm -rf .git",
        "rm -rf .git/objects",
        "rm -r .git/refs",
        "echo junk > .git/HEAD",
        "echo junk > .git/index",
        "git gc -q; echo junk > .git/packed-refs",
    ] {
        let world = repository();
        let before = state(&world);
        world.conversation("one").run(line);
        world.run("undo -y");
        assert_eq!(state(&world), before, "{line}");
    }
}

#[test]
fn a_rebase_or_a_merge_that_stopped_at_a_conflict_goes_back_and_can_go_on_after_a_redo() {
    for verb in ["rebase", "merge", "cherry-pick"] {
        let world = repository();
        world.sh("echo main > b; git commit -qam clash");
        let before = state(&world);
        world.conversation("one").run(&format!("! git {verb} old"));
        world.run("undo -y");
        assert_eq!(state(&world), before, "{verb}");
        assert_has(&world.sh("git status"), "nothing to commit");
        world.run("redo -y");
        world.sh(&format!("echo both > b; git add b; GIT_EDITOR=true git {verb} --continue"));
    }
}

#[test]
fn the_users_later_commits_branches_stashes_and_staging_stay() {
    let world = repository();
    let agent = world.conversation("one");
    agent.run("echo agent > b; git add b; git branch -D old; git stash drop -q");
    world.sh(
        "echo mine | tee committed staged; git add committed; git commit -qm mine committed; git branch mine
        echo later > a; git stash push -qm later a; git add staged; git status >/dev/null",
    );
    undo_step(&world, "echo agent", "");
    state(&world);
    assert_eq!(
        world.sh("git status -s; git branch --format='%(refname:short)' | xargs; git log -1 --format=%s; git stash list | wc -l"),
        "A  staged\nmain mine old\nmine\n2\n"
    );
    assert_has(&world.sh("git reflog old -1"), "belay: undo step 1");
}

#[test]
fn staging_that_the_user_has_committed_since_leaves_no_deletion_staged() {
    let world = repository();
    world.sh("echo mine > mine");
    world.conversation("one").run("git add -A; echo junk > junk");
    world.sh("git commit -qm mine");
    world.run("undo -y");
    assert_eq!(world.sh("git status -s; cat mine"), "mine\n");
}

#[test]
fn a_ref_or_an_index_entry_that_changed_again_is_a_conflict() {
    for (line, later, why) in [
        (
            "git commit -q --allow-empty -m agent",
            "git commit -q --allow-empty -m mine",
            "branch main has moved since",
        ),
        ("git branch -D old", "git branch old main", "branch old has moved since"),
        ("git branch -D old", "git branch old/new", "branch old/new is in the way of branch old"),
        ("git branch new", "git switch -q new", "branch new has been checked out since"),
        ("git rm -q --cached a", "echo mine > a; git add a", "a was staged again since"),
    ] {
        let world = repository();
        world.conversation("one").run(line);
        world.sh(later);
        assert_conflict(&world, line, why);
    }
}

#[test]
fn looking_at_a_repository_changes_nothing_that_counts() {
    let world = repository();
    let agent = world.conversation("one");
    agent.run("rm b");
    agent.run("sh -c 'touch -d yesterday a; git status; git log; git gc -q'");
    assert_has(&world.run("undo -y"), "took back `rm b`");
}

#[test]
fn while_git_holds_a_lock_nothing_is_changed() {
    let world = repository();
    world.conversation("one").run("git reset -q --hard HEAD~1");
    world.sh("touch .git/index.lock");
    assert_has(&world.try_run("undo -y").stderr, "git is at work: .git/index.lock exists");
    assert_eq!(world.sh("cat a; git log -1 --format=%s; rm .git/index.lock"), "1\nstart\n");
    world.run("undo -y");
    assert_eq!(world.sh("cat a; git log -1 --format=%s; git status -s"), "2\nsecond\n");
}

#[test]
fn a_submodule_and_a_repository_with_sha256_are_units_too() {
    let world = World::new();
    world.init_repository();
    world.sh("git init -qb main --object-format=sha256 inner; git -C inner commit -qm inner --allow-empty
        git init -qb main ../library; git -C ../library commit -qm library --allow-empty
        git -c protocol.file.allow=always submodule -q add ../library; git commit -qm module");
    world.track();
    for directory in ["inner", "library"] {
        world.sh(&format!("git -C {directory} branch old"));
        world.conversation(directory).run(&format!("git -C {directory} branch -D old"));
        world.sh(&format!("cd {directory}; git branch mine; git gc -q"));
        world.run("undo -y");
        let branches =
            world.sh(&format!("cd {directory}; git fsck 2>&1; git branch --format='%(refname:short)'"));
        assert_eq!(branches, "main\nmine\nold\n");
    }
}

#[test]
fn a_checkout_does_not_go_back_under_later_commits() {
    let world = repository();
    world.conversation("one").run("git switch -q old");
    world.sh("touch later; git add later; git commit -qm later");
    assert_conflict(&world, "git switch", "HEAD has moved since");
}

#[test]
fn a_git_command_that_has_just_ended_does_not_make_a_checkpoint_doubtful() {
    let world = repository();
    for number in 0..10 {
        let outcome = world.try_run(&format!("exec -- git tag t{number}"));
        assert!(!outcome.stderr.contains("kept changing"), "{outcome:?}");
    }
}

#[test]
fn a_switch_does_not_go_back_to_a_branch_that_has_moved_or_gone() {
    for (later, why) in
        [("git branch -f main HEAD~1", "has moved since"), ("git branch -D main", "has been deleted since")]
    {
        let world = World::new();
        world.init_repository();
        world.sh("git commit -qm second --allow-empty");
        world.track();
        world.run("exec -- git switch -qc topic");
        world.sh(later);
        crate::assert_refused(&world, "undo -y", why);
        world.run("undo -y --overwrite");
        assert_eq!(world.sh("git rev-parse -q --verify HEAD >&2; git branch"), "* main\n");
    }
}
